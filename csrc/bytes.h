// Registers as bytes, and the dot-product instructions. With vec.h, this has all that differs between CPUs.
#pragma once

#include "vec.h"

#if defined(__SSE2__)
#include <emmintrin.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

namespace atomlike {

using Bytes = uint8_t __attribute__((vector_size(4 * kWidth)));
using Halves = uint16_t __attribute__((vector_size(4 * kWidth)));

// An x86 intrinsic at the build's register width.
#if defined(__AVX512F__)
#define X86(name) _mm512_##name
using Register = __m512i;
#elif defined(__AVX2__)
#define X86(name) _mm256_##name
using Register = __m256i;
#elif defined(__SSE2__)
#define X86(name) _mm_##name
using Register = __m128i;
#endif

#if defined(__AVX2__) || defined(__aarch64__)
constexpr bool kFastLookUp = true;
#else
constexpr bool kFastLookUp = false;
#endif

// The next four functions work on each run of 16 bytes by itself, as the x86 instructions do.

INLINE Bytes repeat_16_bytes(const uint8_t* from) {
#if defined(__AVX512F__)
  return Bytes(_mm512_broadcast_i32x4(read<__m128i>(from)));
#elif defined(__AVX2__)
  return Bytes(_mm256_broadcastsi128_si256(read<__m128i>(from)));
#else
  return read<Bytes>(from);
#endif
}

// Each index must be below 16.
INLINE Bytes look_up(Bytes table, Bytes indices) {
#if defined(__AVX2__)
  return Bytes(X86(shuffle_epi8)(Register(table), Register(indices)));
#elif defined(__aarch64__)
  return vqtbl1q_u8(table, indices);
#else
  for (int i = 0; i < 16; ++i) indices[i] = table[indices[i]];
  return indices;
#endif
}

// Bytes of a and b in turn, from their lower or upper eight.
template <int kHalf>
INLINE Bytes zip_bytes(Bytes a, Bytes b) {
#if defined(__SSE2__)
  return Bytes(kHalf ? X86(unpackhi_epi8)(Register(a), Register(b))
                     : X86(unpacklo_epi8)(Register(a), Register(b)));
#elif defined(__aarch64__)
  return kHalf ? vzip2q_u8(a, b) : vzip1q_u8(a, b);
#else
  Bytes out;
  for (int i = 0; i < 16; ++i) out[i] = (i % 2 ? b : a)[kHalf * 8 + i / 2];
  return out;
#endif
}

// The even or the odd bytes of a, and then those of b.
template <int kOdd>
INLINE Bytes unzip_bytes(Bytes a, Bytes b) {
#if defined(__SSE2__)
  auto chosen = [](Bytes both) { return Register(Halves(both) >> 8 * kOdd & 255); };
  return Bytes(X86(packus_epi16)(chosen(a), chosen(b)));
#elif defined(__aarch64__)
  return kOdd ? vuzp2q_u8(a, b) : vuzp1q_u8(a, b);
#else
  Bytes out;
  for (int i = 0; i < 16; ++i) out[i] = (i < 8 ? a : b)[i % 8 * 2 + kOdd];
  return out;
#endif
}

// Part p of 64 bytes that hold the low halves of 32 bytes, and then their high halves.
INLINE Bytes nibbles_of_32_bytes(const char* from, int p) {
#if defined(__AVX512F__)
  constexpr Words kShifts = {0, 0, 0, 0, 0, 0, 0, 0, 4, 4, 4, 4, 4, 4, 4, 4};
  return Bytes(Words(_mm512_broadcast_i64x4(read<__m256i>(from))) >> kShifts & 0x0f0f0f0f);
#else
  int at = p * sizeof(Bytes);
  return Bytes(read<Words>(from + at % 32) >> at / 32 * 4 & 0x0f0f0f0f);
#endif
}

// In each lane, the dot product of two pairs of signed 16-bit numbers.
INLINE Words dot_halves(Words a, Words b) {
#if defined(__SSE2__)
  return Words(X86(madd_epi16)(Register(a), Register(b)));
#elif defined(__aarch64__)
  int16x8_t x = int16x8_t(a), y = int16x8_t(b);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y)));
#else
  return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16));
#endif
}

// As with `fma_in_place`, these sums stay in their registers and in their order.
INLINE Words add_in_place(Words sums, Words added) {
#if defined(__AVX2__)
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(added));
  return sums;
#else
  return sums + added;
#endif
}

#if defined(__AVX2__)
// Adds to each 16-bit sum the dot product of two unsigned bytes with two signed ones.
INLINE Words add_byte_pairs(Words sums, Words codes, Words inputs) {
  asm volatile("vpaddw %1, %0, %0" : "+v"(sums) : "v"(X86(maddubs_epi16)(Register(codes), Register(inputs))));
  return sums;
}
#endif

// The instructions below are not part of a build's instruction set, so they are written in assembly, and may
// run only if the function beside them says that the CPU has them.

#if defined(__AVX512F__)
#define HAS_BYTE_DOT
constexpr bool kByteDotIsSigned = false;
inline bool cpu_has_byte_dot() { return __builtin_cpu_supports("avx512vnni"); }
// Adds to each lane the dot product of four unsigned bytes with four signed ones.
INLINE Words add_byte_dots(Words sums, Words codes, Words inputs) {
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(codes), "v"(inputs));
  return sums;
}

#define HAS_BF16_DOT
inline bool cpu_has_bf16_dot() { return __builtin_cpu_supports("avx512bf16"); }
// Adds to each lane the dot product of two pairs of bfloat16 values.
INLINE Vec add_bf16_dots(Vec sums, Vec a, Vec b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sums.part[0]) : "v"(a.part[0]), "v"(b.part[0]));
  return sums;
}
// Rounds to the nearest, ties to even. A subnormal value becomes 0.
INLINE void store_bf16(uint16_t* to, Vec values) {
  __m256i rounded;
  asm("vcvtneps2bf16 %1, %0" : "=v"(rounded) : "v"(values.part[0]));
  std::memcpy(to, &rounded, sizeof rounded);
}
#else
inline bool cpu_has_bf16_dot() { return false; }
#if defined(__aarch64__)
#define HAS_BYTE_DOT
constexpr bool kByteDotIsSigned = true;
inline bool cpu_has_byte_dot() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP; }
// Adds to each lane the dot product of two sets of four signed bytes.
INLINE Words add_byte_dots(Words sums, Words codes, Words inputs) {
  asm(".arch armv8.2-a+dotprod\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(codes), "w"(inputs));
  return sums;
}
#else
inline bool cpu_has_byte_dot() { return false; }
#endif
#endif

}  // namespace atomlike
