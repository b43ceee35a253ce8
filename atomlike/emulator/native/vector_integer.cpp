// Vector moves, integer arithmetic and bit operations.
#include <algorithm>

#include "lanewise.h"

namespace {

using std::max;
using std::min;

template <class T>
T saturated_if(bool clamps, i64 exact) {
  return clamps ? std::clamp<i64>(exact, std::numeric_limits<T>::min(), std::numeric_limits<T>::max())
                : exact;
}

u64 u24(u32 x) { return x & 0xffffff; }
i64 i24(u32 x) { return i32(x << 8) >> 8; }
u16 selected_half(Lane lane, int source, u32 x) { return lane.op_sel(source) ? x >> 16 : x; }

// Bit i of the table is the result for the inputs (a, b, c) that spell i, with a as the highest bit.
u32 look_up(u32 table, u32 a, u32 b, u32 c) {
  const auto choose = [](u32 condition, u32 set, u32 clear) {
    return (condition & set) | (~condition & clear);
  };
  const auto by_c = [&](int row) { return choose(c, -(table >> (row + 1) & 1), -(table >> row & 1)); };
  return choose(a, choose(b, by_c(6), by_c(4)), choose(b, by_c(2), by_c(0)));
}

// Selectors 0 to 7 take a byte of {high, low}, 8 to 11 spread a half's sign, 12 is 0, and the rest are 0xff.
u32 select_byte(u32 high, u32 low, u32 selector) {
  const u32 byte = (selector & 4 ? high : low) >> 8 * (selector & 3) & 255;
  const u32 sign = (selector & 2 ? high : low) >> (15 + 16 * (selector & 1)) & 1;
  return selector < 8 ? byte : selector < 12 ? 255 * sign : selector == 12 ? 0 : 255;
}

void add_bit_operations(Opcodes& t) {
  for (const char* name : {"v_mov_b32", "v_accvgpr_read_b32", "v_accvgpr_write_b32", "v_accvgpr_mov_b32"}) {
    lanewise(t, name, [](u32 a) { return a; });
  }
  lanewise(t, "v_mov_b64", [](u64 a) { return a; });
  lanewise(t, "v_not_b32", [](u32 a) { return ~a; });
  lanewise(t, "v_and_b32", [](u32 a, u32 b) { return a & b; });
  lanewise(t, "v_or_b32", [](u32 a, u32 b) { return a | b; });
  lanewise(t, "v_xor_b32", [](u32 a, u32 b) { return a ^ b; });
  lanewise(t, "v_xnor_b32", [](u32 a, u32 b) { return ~(a ^ b); });
  lanewise(t, "v_or3_b32", [](u32 a, u32 b, u32 c) { return a | b | c; });
  lanewise(t, "v_and_or_b32", [](u32 a, u32 b, u32 c) { return (a & b) | c; });
  lanewise(t, "v_bfi_b32", [](u32 a, u32 b, u32 c) { return (a & b) | (~a & c); });
  lanewise(t, "v_bfm_b32", [](u32 a, u32 b) { return ((1u << a % 32) - 1) << b % 32; });
  lanewise(t, "v_bfe_u32", [](u32 a, u32 b, u32 c) { return low_bits<u32>(a >> b % 32, c % 32); });
  lanewise(t, "v_bfe_i32", [](i32 a, u32 b, u32 c) { return low_bits<i32>(a >> b % 32, c % 32); });
  lanewise(t, "v_alignbit_b32", [](u32 a, u32 b, u32 c) { return u32((u64(a) << 32 | b) >> c % 32); });
  lanewise(t, "v_alignbyte_b32", [](u32 a, u32 b, u32 c) { return u32((u64(a) << 32 | b) >> c % 4 * 8); });
  lanewise(t, "v_ffbh_u32", [](u32 a) { return a ? std::countl_zero(a) : -1; });
  lanewise(t, "v_ffbh_i32", [](i32 a) { return a != a >> 31 ? std::countl_zero(u32(a ^ a >> 31)) : -1; });
  lanewise(t, "v_ffbl_b32", [](u32 a) { return a ? std::countr_zero(a) : -1; });
  lanewise(t, "v_bcnt_u32_b32", [](u32 a, u32 b) { return std::popcount(a) + b; });
  lanewise(t, "v_bfrev_b32", [](u32 a) {
    u32 reversed = 0;
    for (int bit = 0; bit < 32; bit++) reversed |= (a >> bit & 1) << (31 - bit);
    return reversed;
  });
  lanewise(t, "v_perm_b32", [](u32 a, u32 b, u32 c) {
    return select_byte(a, b, c & 255) | select_byte(a, b, c >> 8 & 255) << 8 |
           select_byte(a, b, c >> 16 & 255) << 16 | select_byte(a, b, c >> 24) << 24;
  });
  const auto bitop = [](Lane lane, u32 a, u32 b, u32 c) { return look_up(lane.in.immediate, a, b, c); };
  const auto bitop_16 = [](Lane lane, u32 a, u32 b, u32 c) {
    return lane.with_half(look_up(lane.in.immediate, selected_half(lane, 0, a), selected_half(lane, 1, b),
                                  selected_half(lane, 2, c)));
  };
  lanewise(t, "v_bitop3_b32", bitop, kTruthTable);
  lanewise(t, "v_bitop3_b16", bitop_16, kTruthTable | kOpSel);

  // These count the set bits of a mask that belong to lower lanes.
  lanewise(t, "v_mbcnt_lo_u32_b32",
           [](Lane lane, u32 a, u32 b) { return std::popcount(a & ((u64(1) << lane.index) - 1)) + b; });
  lanewise(t, "v_mbcnt_hi_u32_b32",
           [](Lane lane, u32 a, u32 b) { return std::popcount(a & ((u64(1) << lane.index) - 1) >> 32) + b; });
}

// "rev" means that the count comes first.
void add_shifts(Opcodes& t) {
  lanewise(t, "v_lshlrev_b16", [](u16 n, u16 a) { return u16(a << n % 16); });
  lanewise(t, "v_lshrrev_b16", [](u16 n, u16 a) { return u16(a >> n % 16); });
  lanewise(t, "v_ashrrev_i16", [](u16 n, i16 a) { return i16(a >> n % 16); });
  lanewise(t, "v_lshlrev_b32", [](u32 n, u32 a) { return a << n % 32; });
  lanewise(t, "v_lshrrev_b32", [](u32 n, u32 a) { return a >> n % 32; });
  lanewise(t, "v_ashrrev_i32", [](u32 n, i32 a) { return a >> n % 32; });
  lanewise(t, "v_lshlrev_b64", [](u32 n, u64 a) { return a << n % 64; });
  lanewise(t, "v_lshrrev_b64", [](u32 n, u64 a) { return a >> n % 64; });
  lanewise(t, "v_ashrrev_i64", [](u32 n, i64 a) { return a >> n % 64; });
  lanewise(t, "v_lshl_or_b32", [](u32 a, u32 n, u32 c) { return a << n % 32 | c; });
  lanewise(t, "v_lshl_add_u32", [](u32 a, u32 n, u32 c) { return (a << n % 32) + c; });
  lanewise(t, "v_lshl_add_u64", [](u64 a, u32 n, u64 c) { return (a << n % 8) + c; });
  lanewise(t, "v_add_lshl_u32", [](u32 a, u32 b, u32 n) { return (a + b) << n % 32; });
}

template <class T>
void add_sums(Opcodes& t, const std::string& type) {
  const auto add = [](Lane lane, T a, T b) { return saturated_if<T>(lane.clamps(), i64(a) + b); };
  const auto sub = [](Lane lane, T a, T b) { return saturated_if<T>(lane.clamps(), i64(a) - b); };
  const auto subrev = [](Lane lane, T a, T b) { return saturated_if<T>(lane.clamps(), i64(b) - a); };
  lanewise(t, "v_add_" + type, add, kClamp);
  lanewise(t, "v_sub_" + type, sub, kClamp);
  if (std::is_unsigned_v<T>) lanewise(t, "v_subrev_" + type, subrev, kClamp);
}

template <class T>
void add_extremes(Opcodes& t, const std::string& type) {
  lanewise(t, "v_min_" + type, [](T a, T b) { return min(a, b); });
  lanewise(t, "v_max_" + type, [](T a, T b) { return max(a, b); });
  if constexpr (sizeof(T) == 4) {
    lanewise(t, "v_min3_" + type, [](T a, T b, T c) { return min(min(a, b), c); });
    lanewise(t, "v_max3_" + type, [](T a, T b, T c) { return max(max(a, b), c); });
    lanewise(t, "v_med3_" + type, [](T a, T b, T c) { return max(min(a, b), min(max(a, b), c)); });
  }
}

void add_products(Opcodes& t) {
  lanewise(t, "v_mul_lo_u16", [](u16 a, u16 b) { return u16(u32(a) * b); });
  lanewise(t, "v_mul_lo_u32", [](u32 a, u32 b) { return a * b; });
  lanewise(t, "v_mul_hi_u32", [](u32 a, u32 b) { return u32(u64(a) * b >> 32); });
  lanewise(t, "v_mul_hi_i32", [](i32 a, i32 b) { return i32(i64(a) * b >> 32); });
  lanewise(t, "v_mul_u32_u24", [](u32 a, u32 b) { return u32(u24(a) * u24(b)); });
  lanewise(t, "v_mul_i32_i24", [](u32 a, u32 b) { return i32(i24(a) * i24(b)); });
  lanewise(t, "v_mul_hi_u32_u24", [](u32 a, u32 b) { return u32(u24(a) * u24(b) >> 32); });
  lanewise(t, "v_mul_hi_i32_i24", [](u32 a, u32 b) { return i32(i24(a) * i24(b) >> 32); });
  lanewise(t, "v_mad_u32_u24", [](u32 a, u32 b, u32 c) { return u32(u24(a) * u24(b) + c); });
  lanewise(t, "v_mad_i32_i24", [](u32 a, u32 b, u32 c) { return i32(i24(a) * i24(b) + c); });
  lanewise(t, "v_mad_legacy_u16", [](u16 a, u16 b, u16 c) { return u16(u32(a) * b + c); });
}

// op_sel names a half of each operand, and the destination keeps its other half.
void add_half_selecting(Opcodes& t) {
  const auto add = [](Lane lane, u32 a, u32 b) {
    const i32 sum = i16(selected_half(lane, 0, a)) + i16(selected_half(lane, 1, b));
    return lane.with_half(saturated_if<i16>(lane.clamps(), sum));
  };
  const auto sub = [](Lane lane, u32 a, u32 b) {
    const i32 difference = i16(selected_half(lane, 0, a)) - i16(selected_half(lane, 1, b));
    return lane.with_half(saturated_if<i16>(lane.clamps(), difference));
  };
  const auto mad = [](Lane lane, u32 a, u32 b, u32 c) {
    return lane.with_half(u32(selected_half(lane, 0, a)) * selected_half(lane, 1, b) +
                          selected_half(lane, 2, c));
  };
  lanewise(t, "v_add_i16", add, kOpSel | kClamp);
  lanewise(t, "v_sub_i16", sub, kOpSel | kClamp);
  lanewise(t, "v_mad_u16", mad, kOpSel);
}

// D, carry out = Operation(a, b, carry in). The forms with no carry in have no fifth operand, which reads 0.
template <class Operation>
void with_carry(Opcodes& table, const std::string& name, const std::string& name_with_carry_in, Operation) {
  const Handler handler = [](Wave& wave, const Instruction& in) {
    const SourceOperand<u32> a(wave, in, in.operands[2], true), b(wave, in, in.operands[3]);
    const u64 carry_in = read_scalar<u64>(wave, in.operands[4]);
    Register result, carries;
    for (int lane = 0; lane < kLanes; lane++) {
      const u64 exact = Operation{}(a[lane], b[lane], carry_in >> lane & 1);
      result[lane] = exact;
      carries[lane] = exact >> 32 & 1;
    }
    write_vector(wave, in, result);
    write_scalar(wave, in.operands[1], mask_of(carries) & wave.exec());
  };
  table.add(name, handler, kSdwa);
  table.add(name_with_carry_in, handler, kSdwa);
}

// {bit 64, D} = a * b + c, for 32-bit a and b.
template <class Narrow, class Wide>
void wide_multiply_add(Wave& wave, const Instruction& in) {
  const SourceOperand<Narrow> a(wave, in, in.operands[2]), b(wave, in, in.operands[3]);
  const SourceOperand<Wide> c(wave, in, in.operands[4]);
  Lanes<u64> result;
  Register top_bits;
  for (int lane = 0; lane < kLanes; lane++) {
    const Wide product = Wide(a[lane]) * b[lane];
    result[lane] = product + c[lane];
    top_bits[lane] = (result[lane] < u64(product)) ^ (product < 0) ^ (c[lane] < 0);
  }
  write_vector(wave, in, result);
  write_scalar(wave, in.operands[1], mask_of(top_bits) & wave.exec());
}

void select(Wave& wave, const Instruction& in) {
  const SourceOperand<u32> if_clear(wave, in, in.operands[1], true), if_set(wave, in, in.operands[2]);
  Register result, chosen;
  for (int lane = 0; lane < kLanes; lane++) {
    result[lane] = if_clear[lane];
    chosen[lane] = if_set[lane];
  }
  write_lanes(result, chosen, read_scalar<u64>(wave, in.operands[3]));
  write_vector(wave, in, result);
}

}  // namespace

void add_vector_integer(Opcodes& t) {
  add_bit_operations(t);
  add_shifts(t);
  add_products(t);
  add_half_selecting(t);
  add_sums<u16>(t, "u16");
  add_sums<u32>(t, "u32");
  add_sums<i32>(t, "i32");
  add_extremes<u16>(t, "u16");
  add_extremes<i16>(t, "i16");
  add_extremes<u32>(t, "u32");
  add_extremes<i32>(t, "i32");
  lanewise(t, "v_add3_u32", [](u32 a, u32 b, u32 c) { return a + b + c; });
  lanewise(t, "v_xad_u32", [](u32 a, u32 b, u32 c) { return (a ^ b) + c; });
  with_carry(t, "v_add_co_u32", "v_addc_co_u32", [](u64 a, u64 b, u64 carry) { return a + b + carry; });
  with_carry(t, "v_sub_co_u32", "v_subb_co_u32", [](u64 a, u64 b, u64 carry) { return a - b - carry; });
  with_carry(t, "v_subrev_co_u32", "v_subbrev_co_u32", [](u64 a, u64 b, u64 carry) { return b - a - carry; });
  t.add("v_mad_u64_u32", wide_multiply_add<u32, u64>);
  t.add("v_mad_i64_i32", wide_multiply_add<i32, i64>);
  t.add("v_cndmask_b32", select, kSigns | kDpp | kSdwa);
}
