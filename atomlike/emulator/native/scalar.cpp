// Scalar arithmetic and comparisons. SCC is the scalar unit's one flag.
#include <functional>
#include <utility>

#include "opcodes.h"
#include "operands.h"

namespace {

// The handler of `D = function(scc, sources...)`, whose first source is operand kFirst.
template <int kFirst, class Function, class Result, class... Sources>
Handler handler_for(Result (Function::*)(bool&, Sources...) const) {
  return [](Wave& wave, const Instruction& in) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      const Result result = Function{}(wave.scc, read_scalar<Sources>(wave, in.operands[kFirst + kIndex])...);
      write_scalar(wave, in.operands[0], result);
    }(std::index_sequence_for<Sources...>());
  };
}

template <class Function>
void scalar(Opcodes& table, const std::string& name, Function) {
  table.add(name, handler_for<1>(&Function::operator()));
}

// The destination is also the first source.
template <class Function>
void in_place(Opcodes& table, const std::string& name, Function) {
  table.add(name, handler_for<0>(&Function::operator()));
}

template <class T>
T flag_nonzero(bool& scc, T result) {
  scc = result != 0;
  return result;
}

u32 flag_carry(bool& scc, u64 result) {
  scc = result >> 32;
  return result;
}

i32 flag_overflow(bool& scc, i64 result) {
  scc = result != i32(result);
  return result;
}

void add_arithmetic(Opcodes& t) {
  scalar(t, "s_add_u32", [](bool& scc, u32 a, u32 b) { return flag_carry(scc, u64(a) + b); });
  scalar(t, "s_sub_u32", [](bool& scc, u32 a, u32 b) { return flag_carry(scc, u64(a) - b); });
  scalar(t, "s_addc_u32", [](bool& scc, u32 a, u32 b) { return flag_carry(scc, u64(a) + b + scc); });
  scalar(t, "s_subb_u32", [](bool& scc, u32 a, u32 b) { return flag_carry(scc, u64(a) - b - scc); });
  scalar(t, "s_add_i32", [](bool& scc, i32 a, i32 b) { return flag_overflow(scc, i64(a) + b); });
  scalar(t, "s_sub_i32", [](bool& scc, i32 a, i32 b) { return flag_overflow(scc, i64(a) - b); });
  in_place(t, "s_addk_i32", [](bool& scc, i32 d, i16 k) { return flag_overflow(scc, i64(d) + k); });
  in_place(t, "s_mulk_i32", [](bool&, i32 d, i16 k) { return d * k; });
  scalar(t, "s_lshl1_add_u32", [](bool& scc, u32 a, u32 b) { return flag_carry(scc, (u64(a) << 1) + b); });
  scalar(t, "s_lshl2_add_u32", [](bool& scc, u32 a, u32 b) { return flag_carry(scc, (u64(a) << 2) + b); });
  scalar(t, "s_lshl3_add_u32", [](bool& scc, u32 a, u32 b) { return flag_carry(scc, (u64(a) << 3) + b); });
  scalar(t, "s_lshl4_add_u32", [](bool& scc, u32 a, u32 b) { return flag_carry(scc, (u64(a) << 4) + b); });
  scalar(t, "s_mul_i32", [](bool&, i32 a, i32 b) { return a * b; });
  scalar(t, "s_mul_hi_i32", [](bool&, i32 a, i32 b) { return i32(i64(a) * b >> 32); });
  scalar(t, "s_mul_hi_u32", [](bool&, u32 a, u32 b) { return u32(u64(a) * b >> 32); });
  scalar(t, "s_abs_i32", [](bool& scc, i32 a) { return flag_nonzero(scc, a < 0 ? -a : a); });
  scalar(t, "s_min_i32", [](bool& scc, i32 a, i32 b) { return (scc = a < b) ? a : b; });
  scalar(t, "s_min_u32", [](bool& scc, u32 a, u32 b) { return (scc = a < b) ? a : b; });
  scalar(t, "s_max_i32", [](bool& scc, i32 a, i32 b) { return (scc = a >= b) ? a : b; });
  scalar(t, "s_max_u32", [](bool& scc, u32 a, u32 b) { return (scc = a >= b) ? a : b; });
  scalar(t, "s_movk_i32", [](bool&, i16 k) { return i32(k); });
  scalar(t, "s_sext_i32_i16", [](bool&, i16 a) { return i32(a); });
  scalar(t, "s_sext_i32_i8", [](bool&, u32 a) { return i32(i8(a)); });
  scalar(t, "s_pack_ll_b32_b16", [](bool&, u32 a, u32 b) { return (a & 0xffff) | b << 16; });
  scalar(t, "s_pack_lh_b32_b16", [](bool&, u32 a, u32 b) { return (a & 0xffff) | (b & 0xffff0000); });
  scalar(t, "s_pack_hh_b32_b16", [](bool&, u32 a, u32 b) { return a >> 16 | (b & 0xffff0000); });
}

// A bitwise operation in both widths, and its form that saves EXEC and then applies the operation to it.
template <class Operation>
void add_bitwise(Opcodes& t, const std::string& name, Operation) {
  scalar(t, name + "_b32", [](bool& scc, u32 a, u32 b) { return flag_nonzero<u32>(scc, Operation{}(a, b)); });
  scalar(t, name + "_b64", [](bool& scc, u64 a, u64 b) { return flag_nonzero<u64>(scc, Operation{}(a, b)); });
  t.add(name + "_saveexec_b64", [](Wave& wave, const Instruction& in) {
    const u64 before = wave.exec(), after = Operation{}(read_scalar<u64>(wave, in.operands[1]), before);
    write_scalar(wave, in.operands[0], before);
    wave.set_sgpr_pair(kExec, flag_nonzero(wave.scc, after));
  });
}

// The instructions that come in a 32-bit and a 64-bit form.
template <class U>
void add_bit_fields(Opcodes& t) {
  using I = std::make_signed_t<U>;
  static constexpr u32 kBits = 8 * sizeof(U);
  const std::string n = std::to_string(kBits);
  scalar(t, "s_mov_b" + n, [](bool&, U a) { return a; });
  scalar(t, "s_cselect_b" + n, [](bool& scc, U a, U b) { return scc ? a : b; });
  scalar(t, "s_not_b" + n, [](bool& scc, U a) { return flag_nonzero<U>(scc, ~a); });
  scalar(t, "s_lshl_b" + n, [](bool& scc, U a, u32 b) { return flag_nonzero<U>(scc, a << b % kBits); });
  scalar(t, "s_lshr_b" + n, [](bool& scc, U a, u32 b) { return flag_nonzero<U>(scc, a >> b % kBits); });
  scalar(t, "s_ashr_i" + n, [](bool& scc, I a, u32 b) { return flag_nonzero<I>(scc, a >> b % kBits); });
  scalar(t, "s_bfe_u" + n,
         [](bool& scc, U a, u32 b) { return flag_nonzero(scc, low_bits<U>(a >> b % kBits, b >> 16 & 127)); });
  scalar(t, "s_bfe_i" + n,
         [](bool& scc, I a, u32 b) { return flag_nonzero(scc, low_bits<I>(a >> b % kBits, b >> 16 & 127)); });
  scalar(t, "s_bfm_b" + n, [](bool&, u32 a, u32 b) { return ((U(1) << a % kBits) - 1) << b % kBits; });
  scalar(t, "s_bcnt1_i32_b" + n, [](bool& scc, U a) { return flag_nonzero(scc, std::popcount(a)); });
  scalar(t, "s_ff1_i32_b" + n, [](bool&, U a) { return a ? std::countr_zero(a) : -1; });
  scalar(t, "s_flbit_i32_b" + n, [](bool&, U a) { return a ? std::countl_zero(a) : -1; });
  in_place(t, "s_bitset0_b" + n, [](bool&, U d, u32 a) { return d & ~(U(1) << a % kBits); });
  in_place(t, "s_bitset1_b" + n, [](bool&, U d, u32 a) { return d | U(1) << a % kBits; });
  scalar(t, "s_brev_b" + n, [](bool&, U a) {
    U reversed = 0;
    for (u32 bit = 0; bit < kBits; bit++) reversed |= (a >> bit & 1) << (kBits - 1 - bit);
    return reversed;
  });
}

template <class Test, class A, class B = A>
void compare(Wave& wave, const Instruction& in) {
  wave.scc = Test{}(read_scalar<A>(wave, in.operands[0]), A(read_scalar<B>(wave, in.operands[1])));
}

template <class Test>
void add_comparison(Opcodes& t, const std::string& name, Test) {
  t.add("s_cmp_" + name + "_i32", compare<Test, i32>);
  t.add("s_cmp_" + name + "_u32", compare<Test, u32>);
  t.add("s_cmpk_" + name + "_i32", compare<Test, i32, i16>);
  t.add("s_cmpk_" + name + "_u32", compare<Test, u32, u16>);
}

template <bool kWanted>
struct BitIs {
  template <class U>
  bool operator()(U a, U bit) const {
    return (a >> bit % (8 * sizeof(U)) & 1) == kWanted;
  }
};

}  // namespace

void add_scalar(Opcodes& t) {
  add_arithmetic(t);
  add_bit_fields<u32>(t);
  add_bit_fields<u64>(t);

  add_bitwise(t, "s_and", [](u64 a, u64 b) { return a & b; });
  add_bitwise(t, "s_or", [](u64 a, u64 b) { return a | b; });
  add_bitwise(t, "s_xor", [](u64 a, u64 b) { return a ^ b; });
  add_bitwise(t, "s_andn2", [](u64 a, u64 b) { return a & ~b; });
  add_bitwise(t, "s_orn2", [](u64 a, u64 b) { return a | ~b; });
  add_bitwise(t, "s_nand", [](u64 a, u64 b) { return ~(a & b); });
  add_bitwise(t, "s_nor", [](u64 a, u64 b) { return ~(a | b); });
  add_bitwise(t, "s_xnor", [](u64 a, u64 b) { return ~(a ^ b); });

  add_comparison(t, "eq", std::equal_to());
  add_comparison(t, "lg", std::not_equal_to());
  add_comparison(t, "lt", std::less());
  add_comparison(t, "le", std::less_equal());
  add_comparison(t, "gt", std::greater());
  add_comparison(t, "ge", std::greater_equal());
  t.add("s_cmp_eq_u64", compare<std::equal_to<>, u64>);
  t.add("s_cmp_lg_u64", compare<std::not_equal_to<>, u64>);
  t.add("s_bitcmp0_b32", compare<BitIs<false>, u32>);
  t.add("s_bitcmp1_b32", compare<BitIs<true>, u32>);
  t.add("s_bitcmp0_b64", compare<BitIs<false>, u64, u32>);
  t.add("s_bitcmp1_b64", compare<BitIs<true>, u64, u32>);
}
