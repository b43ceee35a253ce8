// Vector floating-point arithmetic, in the mode that Triton asks for: round to nearest, subnormals kept.
#include "lanewise.h"

namespace {

constexpr auto larger = extreme<true>;
constexpr auto smaller = extreme<false>;

// Widening an f16 quiets a signalling NaN, so that case is decided first.
template <bool kLarger>
f16 half_extreme(f16 a, f16 b) {
  const auto signals = [](f16 x) { return (x.bits & 0x7fff) > 0x7c00 && !(x.bits & 0x200); };
  return signals(a) || signals(b) ? kNan : extreme<kLarger>(a, b);
}

f32 median(f32 a, f32 b, f32 c) {
  if (any_nan(a, b, c)) return smaller(smaller(a, b), c);
  const f32 largest = larger(larger(a, b), c);
  return largest == a ? larger(b, c) : largest == b ? larger(a, c) : larger(a, b);
}

// The fraction of a tiny negative number would round to 1, and is held just below it.
f32 fraction(f32 x) {
  const f32 rounded = x - std::floor(x);
  return rounded == 1 ? 0x1.fffffep-1f : rounded;
}

// x = mantissa * 2^exponent, with the mantissa's magnitude in [0.5, 1). As an f64, no f32 is subnormal.
bool has_mantissa(f32 x) { return x != 0 && exponent_of(x) != 255; }
i32 frexp_exponent(f32 x) {
  return has_mantissa(x) ? i32(std::bit_cast<u64>(f64(x)) >> 52 & 2047) - 1022 : 0;
}
f32 scaled(f32 x, i64 exponent) { return x * std::bit_cast<f64>((exponent + 1023) << 52); }

// The transcendental unit has no subnormals. It is accurate to one last place; these results are rounded.
f32 flushed(f32 x) { return std::fabs(x) < 0x1p-126f ? std::copysign(0.0f, x) : x; }

// A division is v_div_scale on both operands, Newton steps from v_rcp, v_div_fmas, and v_div_fixup.
//
// v_div_scale multiplies `x`, which is either operand, by 2^64 or 2^-64 where the steps would otherwise
// leave the normal range. It reports whether that changes the quotient, which v_div_fmas then undoes.
// The thresholds are those of AMD's simulator, rocjitsu. The ISA guide's pseudocode differs from them.
std::pair<f32, bool> scale_for_division(f32 x, f32 denominator, f32 numerator) {
  if (numerator == 0 || denominator == 0) return {kNan, false};
  const int gap = exponent_of(numerator) - exponent_of(denominator);
  const bool tiny_reciprocal = exponent_of(denominator) >= 253, tiny_quotient = gap <= -96;
  if (gap >= 96) return {x == denominator ? x * 0x1p64f : x, true};
  if (exponent_of(denominator) == 0) return {x * 0x1p64f, false};
  if (tiny_reciprocal && tiny_quotient) return {x == denominator ? x * 0x1p-64f : x, true};
  if (tiny_reciprocal) return {x * 0x1p-64f, false};
  if (tiny_quotient) return {x == numerator ? x * 0x1p64f : x, true};
  return {exponent_of(numerator) <= 24 ? x * 0x1p64f : x, false};
}

void divide_scale(Wave& wave, const Instruction& in) {
  const SourceOperand<f32> x(wave, in, in.operands[2]), denominator(wave, in, in.operands[3]),
      numerator(wave, in, in.operands[4]);
  Register result, flags;
  for (int lane = 0; lane < kLanes; lane++) {
    const auto [value, changes_quotient] = scale_for_division(x[lane], denominator[lane], numerator[lane]);
    result[lane] = bits_of(value);
    flags[lane] = changes_quotient;
  }
  write_vector(wave, in, result);
  write_scalar(wave, in.operands[1], mask_of(flags) & wave.exec());
}

// A quotient that was scaled down is still at least 1, and one that was scaled up is still far below it.
f32 divide_last_step(Lane lane, f32 a, f32 b, f32 quotient) {
  if (!(lane.wave.sgpr_pair(kVcc) >> lane.index & 1)) return std::fma(a, b, quotient);
  // The scaled result is rounded once. So where the f64 sum is inexact, it is moved off any tie between two
  // f32 values, towards the part that it lost.
  const f64 product = f64(a) * b, sum = product + quotient, lost = product - (sum - quotient);
  const u64 bits = std::bit_cast<u64>(sum);
  const u64 odd = std::fabs(lost) > 0 ? (bits - (std::signbit(lost) != std::signbit(sum))) | 1 : bits;
  return std::bit_cast<f64>(odd) * (exponent_of(quotient) >= 127 ? 0x1p64 : 0x1p-64);
}

f32 divide_fix_up(f32 quotient, f32 denominator, f32 numerator) {
  if (numerator != numerator) return quieted(numerator);
  if (denominator != denominator) return quieted(denominator);
  const bool infinite = denominator == 0 || std::isinf(numerator);
  const bool zero = numerator == 0 || std::isinf(denominator);
  if (infinite && zero) return float_from(0xffc00000);
  f32 magnitude = std::fabs(quotient);
  if (zero || (!infinite && exponent_of(numerator) - exponent_of(denominator) < -150)) {
    magnitude = 0;
  } else if (infinite || exponent_of(quotient) == 255) {
    magnitude = kInfinity;
  }
  return std::signbit(numerator) != std::signbit(denominator) ? -magnitude : magnitude;
}

void add_single(Opcodes& t) {
  lanewise(t, "v_add_f32", [](f32 a, f32 b) { return a + b; });
  lanewise(t, "v_sub_f32", [](f32 a, f32 b) { return a - b; });
  lanewise(t, "v_subrev_f32", [](f32 a, f32 b) { return b - a; });
  lanewise(t, "v_mul_f32", [](f32 a, f32 b) { return a * b; });
  for (const char* name : {"v_fma_f32", "v_fmaak_f32", "v_fmamk_f32"}) {  // the last two hold a literal
    lanewise(t, name, [](f32 a, f32 b, f32 c) { return std::fma(a, b, c); });
  }
  lanewise(t, "v_fmac_f32",
           [](Lane lane, f32 a, f32 b) { return std::fma(a, b, float_from(lane.old_result())); });
  lanewise(t, "v_ldexp_f32", [](f32 a, i32 n) { return scaled(a, n < -400 ? -400 : n > 400 ? 400 : n); });
  lanewise(t, "v_frexp_exp_i32_f32", [](f32 a) { return frexp_exponent(a); });
  lanewise(t, "v_frexp_mant_f32", [](f32 a) { return scaled(a, -frexp_exponent(a)); });

  lanewise(t, "v_max_f32", [](f32 a, f32 b) { return larger(a, b); });
  lanewise(t, "v_min_f32", [](f32 a, f32 b) { return smaller(a, b); });
  lanewise(t, "v_max3_f32", [](f32 a, f32 b, f32 c) { return larger(larger(a, b), c); });
  lanewise(t, "v_min3_f32", [](f32 a, f32 b, f32 c) { return smaller(smaller(a, b), c); });
  lanewise(t, "v_med3_f32", [](f32 a, f32 b, f32 c) { return median(a, b, c); });
  lanewise(t, "v_maximum3_f32", [](f32 a, f32 b, f32 c) { return extreme_or_nan<true>(a, b, c); });
  lanewise(t, "v_minimum3_f32", [](f32 a, f32 b, f32 c) { return extreme_or_nan<false>(a, b, c); });

  lanewise(t, "v_rndne_f32", [](f32 a) { return std::rint(a); });
  lanewise(t, "v_floor_f32", [](f32 a) { return std::floor(a); });
  lanewise(t, "v_ceil_f32", [](f32 a) { return std::ceil(a); });
  lanewise(t, "v_trunc_f32", [](f32 a) { return std::trunc(a); });
  lanewise(t, "v_fract_f32", [](f32 a) { return fraction(a); });

  for (const char* name : {"v_rcp_f32", "v_rcp_iflag_f32"}) {
    lanewise(t, name, [](f32 a) { return flushed(1 / flushed(a)); });
  }
  lanewise(t, "v_sqrt_f32", [](f32 a) { return std::sqrt(flushed(a)); });
  lanewise(t, "v_rsq_f32", [](f32 a) { return f32(1 / std::sqrt(f64(flushed(a)))); });
  lanewise(t, "v_exp_f32", [](f32 a) { return flushed(std::exp2(a)); });
  lanewise(t, "v_log_f32", [](f32 a) { return std::log2(flushed(a)); });

  t.add("v_div_scale_f32", divide_scale, kSigns);
  lanewise(t, "v_div_fmas_f32",
           [](Lane lane, f32 a, f32 b, f32 c) { return divide_last_step(lane, a, b, c); });
  lanewise(t, "v_div_fixup_f32", [](f32 a, f32 b, f32 c) { return divide_fix_up(a, b, c); });
}

}  // namespace

void add_vector_float(Opcodes& t) {
  add_single(t);
  lanewise(t, "v_add_f64", [](f64 a, f64 b) { return a + b; });
  lanewise(t, "v_mul_f64", [](f64 a, f64 b) { return a * b; });
  lanewise(t, "v_fma_f64", [](f64 a, f64 b, f64 c) { return std::fma(a, b, c); });
  lanewise(t, "v_add_f16", [](Lane lane, f16 a, f16 b) { return lane.rounded(a + b); });
  lanewise(t, "v_sub_f16", [](Lane lane, f16 a, f16 b) { return lane.rounded(a - b); });
  lanewise(t, "v_mul_f16", [](Lane lane, f16 a, f16 b) { return lane.rounded(a * b); });
  lanewise(t, "v_max_f16", [](f16 a, f16 b) { return half_extreme<true>(a, b); });
  lanewise(t, "v_min_f16", [](f16 a, f16 b) { return half_extreme<false>(a, b); });
}
