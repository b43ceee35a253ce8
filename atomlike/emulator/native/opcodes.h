// The table of opcodes. Each class of instructions fills in its own, from the file of that name.
#pragma once

#include <string>
#include <unordered_map>

#include "abi.h"

struct Opcode {
  Handler handler;
  u32 modifiers;  // those that the handler honours; the decoder refuses any other
};

struct Opcodes {
  std::unordered_map<std::string, Opcode> by_name;

  void add(const std::string& name, Handler handler, u32 modifiers = 0);
};

void add_scalar(Opcodes&);
void add_control(Opcodes&);
void add_vector_integer(Opcodes&);
void add_vector_float(Opcodes&);
void add_compare(Opcodes&);
void add_convert(Opcodes&);
void add_packed(Opcodes&);
void add_cross_lane(Opcodes&);
void add_matrix(Opcodes&);
void add_lds(Opcodes&);
void add_load_store(Opcodes&);
