// Instructions on two values at once: the halves of a register, or for f32 the registers of a pair.
//
// For the low result, bit k of op_sel says which value of source k is taken, and neg_lo negates it.
// op_sel_hi and neg_hi do the same for the high result. The f16 multiply-adds with one result are here too,
// because they choose their sources' halves in the same way.
#include <algorithm>

#include "lanewise.h"

namespace {

// One value of source number `source`, for each lane.
template <class T>
struct Part {
  Register bits;

  Part(const Wave& wave, const Instruction& in, int source, bool for_high_result) {
    const Operand& operand = in.operands[1 + source];
    const int high = (for_high_result ? in.op_sel_hi : in.op_sel) >> source & 1;
    const bool negate = operand.negate || ((for_high_result ? in.neg_hi : in.neg_lo) >> source & 1);
    constexpr u32 kSign = 1u << (8 * sizeof(T) - 1);
    const u32 kept = operand.absolute ? ~kSign : ~0u, sign = negate ? kSign : 0;
    const int next = sizeof(T) == 4 ? high : 0, shift = sizeof(T) == 4 ? 0 : 16 * high;
    if (operand.kind == Operand::kVector) {
      const Register& from = wave.vgpr[operand.index + next];
      for (int lane = 0; lane < kLanes; lane++) bits[lane] = (from[lane] >> shift & kept) ^ sign;
      return;
    }
    // A constant fills only 32 bits.
    const u32 scalar = operand.kind == Operand::kScalar ? wave.sgpr[operand.index + next]
                       : next                           ? 0
                                                        : scalar_bits<T>(wave, operand);
    for (u32& each : bits.values) each = (scalar >> shift & kept) ^ sign;
  }

  T operator[](int lane) const { return from_bits<T>(bits[lane]); }
};

template <class Function, class T, class... Parts>
Register apply(const Wave& wave, const Instruction& in, const Parts&... parts) {
  Register result;
  for (int lane = 0; lane < kLanes; lane++) {
    result[lane] = to_bits<T>(Function{}(Lane{wave, in, lane}, parts[lane]...));
  }
  return result;
}

template <class Function, class T, class... Sources>
Handler handler_for(T (Function::*)(Lane, Sources...) const) {
  return [](Wave& wave, const Instruction& in) {
    const auto half = [&]<size_t... kIndex>(bool high, std::index_sequence<kIndex...>) {
      return apply<Function, T>(wave, in, Part<Sources>(wave, in, kIndex, high)...);
    };
    Register low = half(false, std::index_sequence_for<Sources...>());
    const Register high = half(true, std::index_sequence_for<Sources...>());
    if constexpr (sizeof(T) == 4) {
      write_lanes(wave.vgpr[in.operands[0].index + 1], high, wave.exec());
    } else {
      for (int lane = 0; lane < kLanes; lane++) low[lane] |= high[lane] << 16;
    }
    write_vector(wave, in, low);
  };
}

template <class Function>
void packed(Opcodes& table, const std::string& name, Function) {
  table.add(name, handler_for(&Function::operator()), kOpSel | kPacked);
}

// Unlike the others, this takes its low result from the first source and its high one from the second.
void move(Wave& wave, const Instruction& in) {
  const Part<u32> low(wave, in, 0, false), high(wave, in, 1, false);
  write_lanes(wave.vgpr[in.operands[0].index], low.bits, wave.exec());
  write_lanes(wave.vgpr[in.operands[0].index + 1], high.bits, wave.exec());
}

f16 fused(Lane lane, f16 a, f16 b, f16 c) { return lane.rounded(rounded_to_odd(f64(a * b) + c)); }

// The result goes to the half that op_sel names, and the destination keeps its other half.
void multiply_add_half(Wave& wave, const Instruction& in) {
  const Part<f16> a(wave, in, 0, false), b(wave, in, 1, false), c(wave, in, 2, false);
  Register result;
  for (int index = 0; index < kLanes; index++) {
    const Lane lane{wave, in, index};
    result[index] = lane.with_half(fused(lane, a[index], b[index], c[index]).bits);
  }
  write_vector(wave, in, result);
}

// In the "mix" instructions, op_sel_hi says that a source is an f16 and not an f32.
Lanes<f32> mixed_source(const Wave& wave, const Instruction& in, int source) {
  Lanes<f32> values;
  if (in.op_sel_hi >> source & 1) {
    const Part<f16> half(wave, in, source, false);
    for (int lane = 0; lane < kLanes; lane++) values[lane] = half[lane];
  } else {
    const SourceOperand<f32> whole(wave, in, in.operands[1 + source]);
    for (int lane = 0; lane < kLanes; lane++) values[lane] = whole[lane];
  }
  return values;
}

// `Place` makes the destination's bits from the f32 result.
template <class Place>
void mixed(Opcodes& table, const std::string& name, Place) {
  const Handler handler = [](Wave& wave, const Instruction& in) {
    const Lanes<f32> a = mixed_source(wave, in, 0), b = mixed_source(wave, in, 1),
                     c = mixed_source(wave, in, 2);
    Register result;
    for (int lane = 0; lane < kLanes; lane++) {
      result[lane] = Place{}(Lane{wave, in, lane}, std::fma(a[lane], b[lane], c[lane]));
    }
    write_vector(wave, in, result);
  };
  table.add(name, handler, kSigns | kOpSel | kPacked);
}

template <class T>
f32 dot2(u32 a, u32 b, f32 sum) {
  return sum + from_bits<T>(a) * from_bits<T>(b) + from_bits<T>(a >> 16) * from_bits<T>(b >> 16);
}

template <class T>
void add_dot_products(Opcodes& t, const std::string& type) {
  // The order of the sums is that of the ISA guide, which differs between the two formats.
  lanewise(t, "v_dot2_f32_" + type, [](u32 a, u32 b, f32 c) {
    return std::is_same_v<T, f16> ? dot2<T>(a, b, c) : dot2<T>(a, b, -0.0f) + c;
  });
  lanewise(t, "v_dot2c_f32_" + type,
           [](Lane lane, u32 a, u32 b) { return dot2<T>(a, b, float_from(lane.old_result())); });
}

}  // namespace

void add_packed(Opcodes& t) {
  packed(t, "v_pk_add_f32", [](Lane, f32 a, f32 b) { return a + b; });
  packed(t, "v_pk_mul_f32", [](Lane, f32 a, f32 b) { return a * b; });
  packed(t, "v_pk_fma_f32", [](Lane, f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
  t.add("v_pk_mov_b32", move, kOpSel);

  packed(t, "v_pk_add_f16", [](Lane lane, f16 a, f16 b) { return lane.rounded(a + b); });
  packed(t, "v_pk_mul_f16", [](Lane lane, f16 a, f16 b) { return lane.rounded(a * b); });
  packed(t, "v_pk_maximum3_f16",
         [](Lane, f16 a, f16 b, f16 c) { return f16(extreme_or_nan<true>(a, b, c)); });
  packed(t, "v_pk_minimum3_f16",
         [](Lane, f16 a, f16 b, f16 c) { return f16(extreme_or_nan<false>(a, b, c)); });
  packed(t, "v_pk_fma_f16", [](Lane lane, f16 a, f16 b, f16 c) { return fused(lane, a, b, c); });
  packed(t, "v_pk_add_u16", [](Lane, u16 a, u16 b) { return u16(a + b); });
  packed(t, "v_pk_sub_u16", [](Lane, u16 a, u16 b) { return u16(a - b); });
  packed(t, "v_pk_sub_i16", [](Lane, i16 a, i16 b) { return i16(a - b); });
  packed(t, "v_pk_mul_lo_u16", [](Lane, u16 a, u16 b) { return u16(u32(a) * b); });
  packed(t, "v_pk_min_u16", [](Lane, u16 a, u16 b) { return std::min(a, b); });
  packed(t, "v_pk_max_u16", [](Lane, u16 a, u16 b) { return std::max(a, b); });
  packed(t, "v_pk_lshlrev_b16", [](Lane, u16 n, u16 a) { return u16(a << n % 16); });
  packed(t, "v_pk_lshrrev_b16", [](Lane, u16 n, u16 a) { return u16(a >> n % 16); });
  packed(t, "v_pk_ashrrev_i16", [](Lane, u16 n, i16 a) { return i16(a >> n % 16); });

  t.add("v_fma_f16", multiply_add_half, kSigns | kOpSel);
  mixed(t, "v_fma_mix_f32", [](Lane, f32 x) { return bits_of(x); });
  mixed(t, "v_fma_mixlo_f16",
        [](Lane lane, f32 x) { return (lane.old_result() & 0xffff0000) | lane.rounded(x).bits; });
  mixed(t, "v_fma_mixhi_f16",
        [](Lane lane, f32 x) { return (lane.old_result() & 0xffff) | u32(lane.rounded(x).bits) << 16; });

  add_dot_products<f16>(t, "f16");
  add_dot_products<bf16>(t, "bf16");
}
