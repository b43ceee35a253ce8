// Vec: sixteen floats, held in one, two or four registers. With bytes.h, this has all that differs between
// CPUs.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <utility>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE [[gnu::always_inline]] inline
#define INLINED __attribute__((always_inline))  // for a lambda
#define UNROLL _Pragma("GCC unroll 16")

namespace atomlike {

constexpr int kLanes = 16;
constexpr float kInfinity = std::numeric_limits<float>::infinity();

#if defined(__AVX512F__)
constexpr int kWidth = 16;         // floats in a register
constexpr int kAccumulators = 24;  // Vecs that a kernel can keep in registers beside its operands
#elif defined(__AVX2__)
constexpr int kWidth = 8;
constexpr int kAccumulators = 6;
#else
constexpr int kWidth = 4;
constexpr int kAccumulators = 6;
#endif
constexpr int kParts = kLanes / kWidth;

using Floats = float __attribute__((vector_size(4 * kWidth)));
using Ints = int32_t __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));

struct Vec {
  Floats part[kParts];
};

template <class T>
INLINE T read(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }  // into L2

// A Vec whose part p is f(p).
template <class F>
INLINE Vec by_part(F f) {
  Vec out;
  UNROLL for (int p = 0; p < kParts; ++p) out.part[p] = f(p);
  return out;
}

INLINE Floats fill(float x) { return x - Floats{}; }
INLINE Vec splat(float x) {
  return by_part([&](int) { return fill(x); });
}

#define LANEWISE(op)                                               \
  INLINE Vec operator op(Vec a, Vec b) {                           \
    return by_part([&](int p) { return a.part[p] op b.part[p]; }); \
  }                                                                \
  INLINE Vec operator op(Vec a, float b) { return a op splat(b); }
LANEWISE(+)
LANEWISE(-)
LANEWISE(*)
LANEWISE(/)
#undef LANEWISE

// The only fused operation: the build turns contraction off, so that the compiler cannot change any bits.
INLINE Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}
INLINE Vec fma(Vec a, Vec b, Vec c) {
  return by_part([&](int p) { return fma(a.part[p], b.part[p], c.part[p]); });
}

// fma for a tile's inner loop. Left to itself, GCC reorders such a loop and copies its sums between
// registers, and then runs out of them.
INLINE Vec fma_in_place(Vec a, Vec b, Vec sums) {
#if defined(__AVX2__)
  return by_part([&](int p) {
    Floats sum = sums.part[p], x = a.part[p], y = b.part[p];
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(y));
    return sum;
  });
#else
  return fma(a, b, sums);
#endif
}

// a < b ? yes : no, per lane.
INLINE Vec if_less(Vec a, Vec b, Vec yes, Vec no) {
  return by_part([&](int p) { return a.part[p] < b.part[p] ? yes.part[p] : no.part[p]; });
}
// Both keep a NaN in `a`.
INLINE Vec max(Vec a, Vec b) { return if_less(a, b, b, a); }
INLINE Vec min(Vec a, Vec b) { return if_less(b, a, b, a); }

INLINE Vec abs(Vec v) {
  return by_part([&](int p) { return Floats(Words(v.part[p]) & 0x7fffffff); });
}

INLINE Vec load(const float* from) {
  return by_part([&](int p) { return read<Floats>(from + p * kWidth); });
}
INLINE void store(float* to, Vec v) {
  UNROLL for (int p = 0; p < kParts; ++p) std::memcpy(to + p * kWidth, &v.part[p], sizeof(Floats));
}

// For a tile's inner loop, which has no register to hold a value that is loaded early or for a second use.
INLINE Vec load_afresh(const void* from) {
  typedef Floats Unaligned __attribute__((aligned(4), may_alias));
  return by_part([&](int p) -> Floats { return static_cast<const volatile Unaligned*>(from)[p]; });
}

// The first `count` lanes; the others read as `rest`.
INLINE Vec load(const float* from, int count, float rest = 0) {
  if (count >= kLanes) return load(from);
  float lanes[kLanes];
  for (int i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : rest;
  return load(lanes);
}
INLINE void store(float* to, Vec v, int count) {
  if (count >= kLanes) return store(to, v);
  float lanes[kLanes];
  store(lanes, v);
  std::copy_n(lanes, count, to);
}

// Calls f(offset, lanes) over `count` values.
template <class F>
INLINE void each_vec(int count, F f) {
  int at = 0;
  for (; at + kLanes <= count; at += kLanes) f(at, kLanes);
  if (at < count) f(at, count - at);
}

INLINE Vec lane_numbers() {
  constexpr float numbers[kLanes] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(numbers);
}

using Quad = float __attribute__((vector_size(16)));

// Combines lane i with lane i + 8, then i + 4, and so on: the same tree at every register width.
template <class F>
INLINE float reduce(Vec v, F f) {
  float lanes[kLanes];
  store(lanes, v);
  auto quad = [&](int i) { return read<Quad>(lanes + 4 * i); };
  Quad q = f(f(quad(0), quad(2)), f(quad(1), quad(3)));
  return f(f(q[0], q[2]), f(q[1], q[3]));
}
INLINE float sum(Vec v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}
// The sum of lanes 0 to 3 and 8 to 11, and the sum of the others.
INLINE std::pair<float, float> sums_of_alternate_quads(Vec v) {
  float lanes[kLanes];
  store(lanes, v);
  Quad a = read<Quad>(lanes) + read<Quad>(lanes + 8), b = read<Quad>(lanes + 4) + read<Quad>(lanes + 12);
  return {(a[0] + a[2]) + (a[1] + a[3]), (b[0] + b[2]) + (b[1] + b[3])};
}
INLINE float largest(Vec v) {
  return reduce(v, [](auto a, auto b) { return a < b ? b : a; });
}

// 1.5 * 2^23. Adding it to a small float rounds that to an integer, ties to even, and leaves it in the low
// bits.
constexpr float kRounder = 12582912.f;

// Within 2 ulp. Exactly 0 below -87, and finite above 88.
INLINE Vec exp(Vec v) {
  return by_part([&](int p) {
    Floats x = v.part[p] > 88.f ? fill(88.f) : v.part[p];
    Floats shifted = fma(x, fill(1.44269504f), fill(kRounder)), twos = shifted - kRounder;
    Floats r = fma(twos, fill(2.12194440e-4f), fma(twos, fill(-0.693359375f), x));  // x - twos * ln 2
    Floats series = fill(1.f / 5040);
    for (float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 0.5f, 1.f, 1.f})
      series = fma(series, r, fill(term));
    return x < -87.f ? Floats{} : series * Floats((Words(shifted) + 127) << 23);
  });
}
INLINE Vec sigmoid(Vec x) { return splat(1) / (exp(splat(0) - x) + 1); }
INLINE Vec tanh(Vec x) {
  Vec square = x * x;  // the closed form cancels near 0, where the series is exact enough
  Vec series = fma(fma(square, splat(2.f / 15), splat(-1.f / 3)) * square, x, x);
  return if_less(square, splat(0.01f), series, sigmoid(x + x) * 2 - 1);
}

// Sixteen narrow integers as 32-bit lanes, with or without sign as T has it.
template <class T>
INLINE Ints extend(const T* from) {
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 2) return Ints(_mm512_cvtepu16_epi32(read<__m256i>(from)));
  if constexpr (sizeof(T) == 1 && T(-1) < 0) return Ints(_mm512_cvtepi8_epi32(read<__m128i>(from)));
  return Ints(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 2) return Ints(_mm256_cvtepu16_epi32(read<__m128i>(from)));
  __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
  return Ints(T(-1) < 0 ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
#else
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kWidth)));
  return __builtin_convertvector(read<Narrow>(from), Ints);
#endif
}

// The low bits of each lane, as a vector of sixteen 8-bit or 16-bit integers.
template <class Narrow>
INLINE Narrow narrow(Vec v) {
  using Wide = int32_t __attribute__((vector_size(4 * kLanes)));
  using Half = int16_t __attribute__((vector_size(2 * kLanes)));
#if defined(__AVX512F__)
  if constexpr (sizeof(Narrow) == kLanes) return Narrow(_mm512_cvtepi32_epi8(__m512i(v.part[0])));
#endif
  return __builtin_convertvector(__builtin_convertvector(read<Wide>(&v), Half), Narrow);
}

INLINE Floats to_floats(Ints values) { return __builtin_convertvector(values, Floats); }

// Finite values of a small float type, from their bits. Subnormals go through an integer, since a
// float32 subnormal is slow on some CPUs.
template <int kExponentBits, int kMantissaBits>
INLINE Floats widen_small_float(Ints bits) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1, kSign = kExponentBits + kMantissaBits;
  Ints size = bits & ((1 << kSign) - 1);
  Floats normal = Floats((size << (23 - kMantissaBits)) + ((127 - kBias) << 23));
  Floats subnormal = to_floats(size) * (2.f / (1 << (kBias + kMantissaBits)));
  return Floats(Words(size < (1 << kMantissaBits) ? subnormal : normal) | Words(bits) >> kSign << 31);
}

INLINE Vec widen_fp16(const uint16_t* from) {
  return by_part([&](int p) -> Floats {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(read<__m256i>(from + p * kWidth));
#elif defined(__AVX2__)
    return _mm256_cvtph_ps(read<__m128i>(from + p * kWidth));
#elif defined(__aarch64__)
    return vcvt_f32_f16(read<float16x4_t>(from + p * kWidth));
#else
    Ints bits = extend(from + p * kWidth);
    return (bits & 0x7c00) == 0x7c00 ? fill(NAN) : widen_small_float<5, 10>(bits);
#endif
  });
}

INLINE Vec widen_fp8(const uint8_t* from) {
  return by_part([&](int p) {
    Ints bits = extend(from + p * kWidth);
    return (bits & 0x7f) == 0x7f ? fill(NAN) : widen_small_float<4, 3>(bits);
  });
}

INLINE Floats widen_fp4(Ints bits) {
#if defined(__AVX512F__)
  constexpr Floats kValues = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6, -0.f, -0.5f, -1, -1.5f, -2, -3, -4, -6};
  return _mm512_permutexvar_ps(__m512i(bits), kValues);
#elif defined(__AVX2__)
  constexpr Floats kSizes = {0, 0.5f, 1, 1.5f, 2, 3, 4, 6};
  return Floats(Words(_mm256_permutevar8x32_ps(kSizes, __m256i(bits))) | Words(bits) >> 3 << 31);
#else
  return widen_small_float<2, 1>(bits);
#endif
}

INLINE Vec widen_bf16(const uint16_t* from) {
  return by_part([&](int p) { return Floats(Words(extend(from + p * kWidth)) << 16); });
}

// 32 bfloat16 values as they lie in memory, two to a lane. A shift widens the first of each, and a mask the
// second.
INLINE Vec load_pairs(const uint16_t* from) {
  return by_part([&](int p) { return read<Floats>(from + 2 * p * kWidth); });
}
INLINE Vec first_of_pairs(Vec pairs) {
  return by_part([&](int p) { return Floats(Words(pairs.part[p]) << 16); });
}
INLINE Vec second_of_pairs(Vec pairs) {
  return by_part([&](int p) { return Floats(Words(pairs.part[p]) & 0xffff0000); });
}

// Lanes of a and b in turn, from their lower or upper halves.
template <int kHalf, size_t... kLane>
INLINE Floats zip(Floats a, Floats b, std::index_sequence<kLane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, (kLane / 2 + kHalf * kWidth / 2 + kLane % 2 * kWidth)...);
#else
  return __builtin_shuffle(a, b, Ints{int(kLane / 2 + kHalf * kWidth / 2 + kLane % 2 * kWidth)...});
#endif
}

// Writes a[0], b[0], a[1], b[1], ...
INLINE void store_interleaved(float* to, Vec a, Vec b) {
  UNROLL for (int p = 0; p < kParts; ++p) {
    Floats halves[] = {zip<0>(a.part[p], b.part[p], std::make_index_sequence<kWidth>()),
                       zip<1>(a.part[p], b.part[p], std::make_index_sequence<kWidth>())};
    std::memcpy(to + 2 * p * kWidth, halves, sizeof halves);
  }
}

// Writes the transpose of 16 Vecs to `to`, as [16][16].
template <class Row>
INLINE void transpose(Row row, float* to) {
  UNROLL for (int down = 0; down < kParts; ++down) {
    Vec rows[kWidth];
    UNROLL for (int i = 0; i < kWidth; ++i) rows[i] = row(down * kWidth + i);
    UNROLL for (int across = 0; across < kParts; ++across) {
      Floats square[kWidth], next[kWidth];
      UNROLL for (int i = 0; i < kWidth; ++i) square[i] = rows[i].part[across];
      UNROLL for (int round = 1; round < kWidth; round *= 2) {  // log2(n) perfect shuffles transpose n x n
        UNROLL for (int i = 0; i < kWidth / 2; ++i) {
          next[2 * i] = zip<0>(square[i], square[i + kWidth / 2], std::make_index_sequence<kWidth>());
          next[2 * i + 1] = zip<1>(square[i], square[i + kWidth / 2], std::make_index_sequence<kWidth>());
        }
        UNROLL for (int i = 0; i < kWidth; ++i) square[i] = next[i];
      }
      UNROLL for (int i = 0; i < kWidth; ++i)
          std::memcpy(to + (across * kWidth + i) * kLanes + down * kWidth, &square[i], sizeof(Floats));
    }
  }
}

}  // namespace atomlike
