#include "opcodes.h"

void Opcodes::add(const std::string& name, Handler handler, u32 modifiers) {
  by_name[name] = {handler, modifiers};
}

namespace {

const Opcodes& all_opcodes() {
  static const Opcodes opcodes = [] {
    Opcodes table;
    for (const auto add : {add_scalar, add_control, add_vector_integer, add_vector_float, add_compare,
                           add_convert, add_packed, add_cross_lane, add_matrix, add_lds, add_load_store}) {
      add(table);
    }
    return table;
  }();
  return opcodes;
}

}  // namespace

// Calls `visit` with every opcode.
extern "C" void list_opcodes(void (*visit)(const char* name, Handler handler, u32 modifiers)) {
  for (const auto& [name, opcode] : all_opcodes().by_name) {
    visit(name.c_str(), opcode.handler, opcode.modifiers);
  }
}
