// The number formats that instructions read and write.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>

using u8 = uint8_t;
using i8 = int8_t;
using u16 = uint16_t;
using i16 = int16_t;
using u32 = uint32_t;
using i32 = int32_t;
using u64 = uint64_t;
using i64 = int64_t;
using f32 = float;
using f64 = double;

constexpr f32 kNan = std::numeric_limits<f32>::quiet_NaN();
constexpr f32 kInfinity = std::numeric_limits<f32>::infinity();

inline u32 bits_of(f32 x) { return std::bit_cast<u32>(x); }
inline f32 float_from(u32 bits) { return std::bit_cast<f32>(bits); }
inline int exponent_of(f32 x) { return bits_of(x) >> 23 & 255; }  // with its bias

inline bool is_signalling(f32 x) { return x != x && !(bits_of(x) & 0x400000); }
inline f32 quieted(f32 x) { return float_from(bits_of(x) | 0x400000); }

// IEEE 754-2008's maxNum and minNum: a quiet NaN loses to a number, and -0 is less than +0.
template <bool kLarger>
f32 extreme(f32 a, f32 b) {
  const f32 of_equals = float_from(kLarger ? bits_of(a) & bits_of(b) : bits_of(a) | bits_of(b));
  const f32 of_numbers = a == b ? of_equals : (a > b) == kLarger ? a : b;
  return is_signalling(a) ? quieted(a) : is_signalling(b) ? quieted(b) : a != a ? b : b != b ? a : of_numbers;
}

inline bool any_nan(f32 a, f32 b, f32 c) { return (a != a) | (b != b) | (c != c); }

// IEEE 754-2019's maximum and minimum, in which a NaN wins.
template <bool kLarger>
f32 extreme_or_nan(f32 a, f32 b, f32 c) {
  return any_nan(a, b, c) ? kNan : extreme<kLarger>(extreme<kLarger>(a, b), c);
}

// The low `width` bits of x, extended with zeros or, if T is signed, with the highest of them.
template <class T>
T low_bits(T x, u32 width) {
  constexpr u32 kBits = 8 * sizeof(T);
  if (width == 0) return 0;
  return width >= kBits ? x : T(x << (kBits - width)) >> (kBits - width);
}

// The magnitudes of a format narrower than f32. Signs, infinities and NaNs are left to the caller.
template <int kMantissaBits, int kBias>
struct Magnitude {
  static constexpr int kDropped = 23 - kMantissaBits;
  static constexpr u32 kRebias = (127 - kBias) << kMantissaBits;
  static constexpr f32 kSubnormalStep = 1.0f / (1u << (kBias - 1 + kMantissaBits));

  static f32 widen(u32 code) {
    return code >> kMantissaBits ? float_from((code + kRebias) << kDropped) : code * kSubnormalStep;
  }

  // Rounds to nearest even. A value that is too large gives a code above the format's largest.
  static u32 narrow(f32 x) {
    x = std::fabs(x);
    if (x < kSubnormalStep * (1 << kMantissaBits)) return u32(std::rint(x / kSubnormalStep));
    const u32 bits = bits_of(x);
    return ((bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped) - kRebias;
  }
};

struct f16 {
  u16 bits;

  f16() = default;
  f16(f32 x) {
    const u32 code = Magnitude<10, 15>::narrow(x);
    bits = (bits_of(x) >> 16 & 0x8000) | (x != x ? 0x7e00 : code < 0x7c00 ? code : 0x7c00);
  }
  operator f32() const {
    const u32 code = bits & 0x7fff;
    const f32 magnitude = code > 0x7c00 ? kNan : code == 0x7c00 ? kInfinity : Magnitude<10, 15>::widen(code);
    return bits & 0x8000 ? -magnitude : magnitude;
  }
};

// x as an f32 whose last bit is set if any bit was dropped. Rounding that to f16 is like rounding x itself.
inline f32 rounded_to_odd(f64 x) {
  constexpr u64 kDropped = (u64(1) << 29) - 1;
  const u64 bits = std::bit_cast<u64>(x);
  return std::bit_cast<f64>((bits | ((bits & kDropped) + kDropped)) & ~kDropped);
}

struct bf16 {
  u16 bits;

  bf16() = default;
  bf16(f32 x) {
    const u32 wide = bits_of(x);
    bits = x != x ? wide >> 16 | 0x40 : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
  }
  operator f32() const { return float_from(u32(bits) << 16); }
};

// Two values in one register, or in a pair of registers.
template <class T>
struct Pair {
  T low, high;
};

// gfx950's FP8 (OCP E4M3): no infinity, and NaN where every exponent and mantissa bit is set. In both FP8
// formats, what is too large becomes NaN, or with `saturate` the largest value. That includes infinity.
struct Fp8Ocp {
  static f32 widen(u8 code) {
    const f32 magnitude = (code & 127) == 127 ? kNan : Magnitude<3, 7>::widen(code & 127);
    return code & 128 ? -magnitude : magnitude;
  }
  static u8 narrow(f32 x, bool saturate) {
    const u32 code = Magnitude<3, 7>::narrow(x);
    return (bits_of(x) >> 24 & 128) | (code <= 126 ? code : saturate && x == x ? 126 : 127);
  }
};

// gfx942's FP8 (E4M3 FNUZ): a bias of 8, and NaN in the place of negative zero.
struct Fp8Fnuz {
  static f32 widen(u8 code) {
    const f32 magnitude = Magnitude<3, 8>::widen(code & 127);
    return code == 128 ? kNan : code & 128 ? -magnitude : magnitude;
  }
  static u8 narrow(f32 x, bool saturate) {
    const u32 code = Magnitude<3, 8>::narrow(x);
    if (code > 127 && !(saturate && x == x)) return 128;
    return code == 0 ? 0 : (bits_of(x) >> 24 & 128) | (code > 127 ? 127 : code);
  }
};

// FP4 (E2M1), from the low four bits.
inline f32 widen_fp4(u32 code) {
  const f32 magnitude = Magnitude<1, 1>::widen(code & 7);
  return code & 8 ? -magnitude : magnitude;
}

// Scaled conversions take only the exponent of their f32 scale, as an E8M0 number.
inline f32 e8m0_of(f32 scale) {
  const int exponent = exponent_of(scale);
  return exponent == 255 ? kNan : exponent ? float_from(exponent << 23) : 0x1p-127f;
}
