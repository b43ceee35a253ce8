// The ways to multiply unsigned codes by 8-bit activations. All of them give the exact integer sum.
//
// Each lane's 32 bits hold 4 or 8 codes of one output. Shifts and masks split them into kSplits operands, and
// each operand meets 32 bits of activations, which have been put in the matching order. A sum starts from an
// offset that takes the middle code, 8 or 128, away from every code.
#pragma once

#include "bytes.h"

namespace atomlike {

template <int kCodeBits, class ItemType>
struct Dot {
  using Item = ItemType;  // holds an activation, and a code in an operand
  static constexpr int kBits = kCodeBits, kStep = 32 / kBits, kSplits = 8 * sizeof(Item) / kBits;
  static constexpr int kMiddle = 1 << (kBits - 1);

  // Which of a run of activations belongs at this place.
  static constexpr int source(int place) {
    constexpr int kItems = kStep / kSplits;
    return place / kStep * kStep + place % kItems * kSplits + place % kStep / kItems;
  }
  INLINE static Words operand(Words codes, int split) {
    constexpr uint32_t kMask = ((1 << kBits) - 1) * (sizeof(Item) == 1 ? 0x01010101u : 0x00010001u);
    return codes >> kBits * split & kMask;
  }
  // `first` sums the first four of every eight activations, and `second` sums the others.
  INLINE static uint32_t offset(uint32_t first, uint32_t second) { return -kMiddle * (first + second); }
  INLINE static Ints finish(Words sums) { return Ints(sums); }
};

// Pairs of 16-bit numbers, which every CPU can multiply.
template <int kBits>
struct HalfDot : Dot<kBits, int16_t> {
  INLINE static Words add(Words sums, Words codes, Words inputs) { return sums + dot_halves(codes, inputs); }
};

#if defined(__AVX2__)
// Twice as fast, for 4-bit codes. A 16-bit sum may wrap on the way, but it ends as 32 products of at most
// 8 * 127, which fit.
struct BytePairDot : Dot<4, int8_t> {
  INLINE static uint32_t offset(uint32_t first, uint32_t second) {
    return uint16_t(-kMiddle * first) | -kMiddle * second << 16;
  }
  INLINE static Words add(Words sums, Words codes, Words inputs) {
    return add_byte_pairs(sums, codes, inputs);
  }
  INLINE static Ints finish(Words sums) { return Ints(dot_halves(sums, Words{} + 0x00010001)); }
};
using PlainDot4 = BytePairDot;
#else
using PlainDot4 = HalfDot<4>;
#endif

#if defined(HAS_BYTE_DOT)
// VNNI, or Arm's dot product. The latter takes signed codes, so an 8-bit one has its middle taken off first.
template <int kBits>
struct ByteDot : Dot<kBits, int8_t> {
  using Base = Dot<kBits, int8_t>;
  static constexpr bool kCentres = kByteDotIsSigned && kBits == 8;
  INLINE static Words operand(Words codes, int split) {
    return kCentres ? codes ^ 0x80808080 : Base::operand(codes, split);
  }
  INLINE static uint32_t offset(uint32_t first, uint32_t second) {
    return kCentres ? 0 : Base::offset(first, second);
  }
  INLINE static Words add(Words sums, Words codes, Words inputs) {
    return add_byte_dots(sums, codes, inputs);
  }
};
#endif

}  // namespace atomlike
