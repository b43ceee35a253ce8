// Conversions between number formats.
#include "lanewise.h"

namespace {

// Towards zero, saturating, with NaN as 0.
template <class T>
T to_integer(f64 x) {
  using Limits = std::numeric_limits<T>;
  return x != x ? 0 : x <= Limits::min() ? Limits::min() : x >= Limits::max() ? Limits::max() : T(x);
}

// Towards zero, so a finite value never becomes infinite.
f16 truncated(f32 x) {
  f16 nearest = x;
  nearest.bits -= std::fabs(f32(nearest)) > std::fabs(x);
  return nearest;
}

// x in the format T. The wave's mode may keep a finite x from overflowing a 16-bit format.
template <class T, class Wide>
T rounded_to(Lane lane, Wide x) {
  constexpr Wide kLargest = std::is_same_v<T, f16> ? 65504 : 0x1.fep127;
  const bool held = sizeof(T) == 2 && lane.wave.saturate && std::isfinite(x) && std::fabs(x) > kLargest;
  return f32(held ? std::copysign(kLargest, x) : x);
}

// The product is exact as an f64.
template <class T>
Pair<T> scaled_pair(Lane lane, f64 low, f64 high, f32 scale) {
  return {rounded_to<T>(lane, low * e8m0_of(scale)), rounded_to<T>(lane, high * e8m0_of(scale))};
}

f32 widen_fp8(Lane lane, u8 code) {
  return lane.wave.device->launch.fnuz ? Fp8Fnuz::widen(code) : Fp8Ocp::widen(code);
}

// The destination, with two FP8 values in the half that op_sel names.
u32 with_fp8_pair(Lane lane, f32 low, f32 high) {
  const auto narrow = lane.wave.device->launch.fnuz ? Fp8Fnuz::narrow : Fp8Ocp::narrow;
  return lane.with_half(narrow(low, lane.wave.saturate) | narrow(high, lane.wave.saturate) << 8);
}

// gfx950 widens two values at once and scales them. op_sel names the half or the byte that holds them.
template <class T>
void add_scaled_widening(Opcodes& t, const std::string& type) {
  const auto from_fp8 = [](Lane lane, u32 codes, f32 scale) {
    codes >>= 16 * lane.op_sel(0);
    return scaled_pair<T>(lane, Fp8Ocp::widen(codes), Fp8Ocp::widen(codes >> 8), scale);
  };
  const auto from_fp4 = [](Lane lane, u32 codes, f32 scale) {
    codes >>= 8 * (lane.in.op_sel & 3);
    return scaled_pair<T>(lane, widen_fp4(codes), widen_fp4(codes >> 4), scale);
  };
  lanewise(t, "v_cvt_scalef32_pk_" + type + "_fp8", from_fp8, kOpSel);
  lanewise(t, "v_cvt_scalef32_pk_" + type + "_fp4", from_fp4, kOpSel);
}

void add_narrow_formats(Opcodes& t) {
  add_scaled_widening<f32>(t, "f32");
  add_scaled_widening<f16>(t, "f16");
  add_scaled_widening<bf16>(t, "bf16");
  const auto narrow = [](Lane lane, f32 a, f32 b) { return with_fp8_pair(lane, a, b); };
  const auto narrow_scaled = [](Lane lane, f32 a, f32 b, f32 scale) {
    return with_fp8_pair(lane, a / e8m0_of(scale), b / e8m0_of(scale));
  };
  const auto widen_pair = [](Lane lane, u32 a) {
    return Pair<f32>{widen_fp8(lane, a), widen_fp8(lane, a >> 8)};
  };
  const auto widen_scaled = [](Lane lane, u32 codes, f32 scale) {
    return Fp8Ocp::widen(codes >> 8 * (lane.in.op_sel & 3)) * e8m0_of(scale);
  };
  lanewise(t, "v_cvt_scalef32_f32_fp8", widen_scaled, kOpSel);
  lanewise(t, "v_cvt_pk_fp8_f32", narrow, kOpSel);
  lanewise(t, "v_cvt_scalef32_pk_fp8_f32", narrow_scaled, kOpSel);
  // SDWA selects these two's source.
  lanewise(t, "v_cvt_f32_fp8", [](Lane lane, u32 a) { return widen_fp8(lane, a); });
  lanewise(t, "v_cvt_pk_f32_fp8", widen_pair, kSdwa);
}

}  // namespace

void add_convert(Opcodes& t) {
  lanewise(t, "v_cvt_f32_i32", [](i32 a) { return f32(a); });
  lanewise(t, "v_cvt_f32_u32", [](u32 a) { return f32(a); });
  lanewise(t, "v_cvt_f32_ubyte0", [](u32 a) { return f32(a & 255); });
  lanewise(t, "v_cvt_f32_ubyte1", [](u32 a) { return f32(a >> 8 & 255); });
  lanewise(t, "v_cvt_f32_ubyte2", [](u32 a) { return f32(a >> 16 & 255); });
  lanewise(t, "v_cvt_f32_ubyte3", [](u32 a) { return f32(a >> 24); });
  lanewise(t, "v_cvt_i32_f32", [](f32 a) { return to_integer<i32>(a); });
  lanewise(t, "v_cvt_u32_f32", [](f32 a) { return to_integer<u32>(a); });
  lanewise(t, "v_cvt_f64_i32", [](i32 a) { return f64(a); });
  lanewise(t, "v_cvt_f64_u32", [](u32 a) { return f64(a); });
  lanewise(t, "v_cvt_i32_f64", [](f64 a) { return to_integer<i32>(a); });
  lanewise(t, "v_cvt_f64_f32", [](f32 a) { return f64(a); });
  lanewise(t, "v_cvt_f32_f64", [](f64 a) { return f32(a); });

  lanewise(t, "v_cvt_f32_f16", [](f16 a) { return f32(a); });
  lanewise(t, "v_cvt_f16_f32", [](Lane lane, f32 a) { return lane.rounded(a); });
  lanewise(t, "v_cvt_f16_i16", [](i16 a) { return f16(a); });
  lanewise(t, "v_cvt_f16_u16", [](Lane lane, u16 a) { return lane.rounded(a); });
  lanewise(t, "v_cvt_pk_f16_f32",
           [](Lane lane, f32 a, f32 b) { return Pair<f16>{lane.rounded(a), lane.rounded(b)}; });
  lanewise(t, "v_cvt_pkrtz_f16_f32", [](f32 a, f32 b) { return Pair<f16>{truncated(a), truncated(b)}; });
  lanewise(t, "v_cvt_f32_bf16", [](bf16 a) { return f32(a); });
  lanewise(t, "v_cvt_pk_bf16_f32", [](Lane lane, f32 a, f32 b) {
    return u32(rounded_to<bf16>(lane, a).bits) | u32(rounded_to<bf16>(lane, b).bits) << 16;
  });
  lanewise(t, "v_pack_b32_f16", [](f16 a, f16 b) { return Pair<f16>{a, b}; });
  add_narrow_formats(t);
}
