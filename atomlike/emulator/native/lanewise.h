// Turns a function of one lane's values into the handler of a vector instruction.
//
//   lanewise(table, "v_add_u32", [](u32 a, u32 b) { return a + b; });
//
// The parameters' types say how the sources are read. A bool result sets a lane's bit in a scalar pair, and
// a 16-bit result clears the high half of its register. A function that needs more than its sources takes a
// `Lane` first.
#pragma once

#include <utility>

#include "opcodes.h"
#include "operands.h"

struct Lane {
  const Wave& wave;
  const Instruction& in;
  int index;

  u32 old_result() const { return wave.vgpr[in.operands[0].index][index]; }
  bool clamps() const { return in.has(kClamp); }
  bool op_sel(int operand) const { return in.op_sel >> operand & 1; }

  // x as an f16, which the wave's mode may keep from overflowing.
  f16 rounded(f32 x) const {
    const bool held = wave.saturate && std::isfinite(x) && std::fabs(x) > 65504;
    return held ? std::copysign(65504.0f, x) : x;
  }

  // The destination, with `bits` in the half that op_sel names and the other half kept.
  u32 with_half(u16 bits) const {
    return op_sel(3) ? (old_result() & 0xffff) | u32(bits) << 16 : (old_result() & 0xffff0000) | bits;
  }
};

template <class Function, bool kTakesLane, class Result, class... Sources>
struct LanewiseHandler {
  template <size_t... kIndex>
  static void run(Wave& wave, const Instruction& in, std::index_sequence<kIndex...>) {
    apply(wave, in, SourceOperand<Sources>(wave, in, in.operands[1 + kIndex], kIndex == 0)...);
  }

  static void apply(Wave& wave, const Instruction& in, const SourceOperand<Sources>&... sources) {
    Lanes<BitsOf<Result>> result;
    for (int lane = 0; lane < kLanes; lane++) {
      Result value;
      if constexpr (kTakesLane) {
        value = Function{}(Lane{wave, in, lane}, sources[lane]...);
      } else {
        value = Function{}(sources[lane]...);
      }
      if constexpr (std::is_same_v<Result, bool>) {
        result[lane] = value;
      } else {
        result[lane] = to_bits(value);
      }
    }
    if constexpr (std::is_same_v<Result, bool>) {
      write_scalar(wave, in.operands[0], mask_of(result) & wave.exec());
    } else {
      if constexpr (std::is_same_v<Result, f32>) {
        if (in.has(kClamp)) clamp_to_unit(result);
      }
      write_vector(wave, in, result);
    }
  }

  static void clamp_to_unit(Register& result) {
    for (u32& bits : result.values) {
      const f32 x = float_from(bits);
      bits = bits_of(x > 1 ? 1 : x > 0 ? x : 0);  // NaN becomes 0
    }
  }

  static Opcode opcode() {
    const Handler handler = [](Wave& wave, const Instruction& in) {
      run(wave, in, std::index_sequence_for<Sources...>());
    };
    const bool wide = ((sizeof(Sources) == 8) || ...) || sizeof(Result) == 8;
    return {handler, ((kIsFloat<Sources> || ...) ? kSigns : 0u) | (wide ? 0u : kDpp | kSdwa) |
                         (std::is_same_v<Result, f32> ? kClamp : 0u)};
  }
};

template <class Function, class Result, class... Sources>
Opcode lanewise_opcode(Result (Function::*)(Sources...) const) {
  return LanewiseHandler<Function, false, Result, Sources...>::opcode();
}

template <class Function, class Result, class... Sources>
Opcode lanewise_opcode(Result (Function::*)(Lane, Sources...) const) {
  return LanewiseHandler<Function, true, Result, Sources...>::opcode();
}

// `modifiers` are those that the function itself attends to.
template <class Function>
void lanewise(Opcodes& table, const std::string& name, Function, u32 modifiers = 0) {
  const Opcode opcode = lanewise_opcode(&Function::operator());
  table.add(name, opcode.handler, opcode.modifiers | modifiers);
}
