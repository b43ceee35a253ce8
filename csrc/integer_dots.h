// The ways to multiply unsigned codes by 8-bit activations. All of them give the exact integer sum.
//
// Each lane's 32 bits hold 4 or 8 codes of one output. Shifts and masks split them into kSplits operands, and
// each operand meets 32 bits of activations, which have been put in the matching order. A sum starts from an
// offset that takes kCentre away from every code.
#pragma once

#include "bytes.h"

namespace atomlike {

// The weights have kWeightBits, and their codes lie kCodeBits apart. The two differ for 4-bit weights that
// have been widened: each code is then a byte, which is kCentre more than the weight's integer value.
template <int kWeightBits, int kCodeBits, class ItemType>
struct Dot {
  using Item = ItemType;  // holds an activation, and a code in an operand
  using Widened = void;   // the Dot for this one's weights once they are widened, if that pays
  static constexpr int kBits = kCodeBits, kStep = 32 / kBits, kSplits = 8 * sizeof(Item) / kBits;
  static constexpr int kGroup = 8 * kWeightBits;  // the most activations that share a scale
  static constexpr int kCentre = kWeightBits == 4 ? 16 : 128;

  // Which of a run of activations belongs at this place.
  static constexpr int source(int place) {
    constexpr int kItems = kStep / kSplits;
    return place / kStep * kStep + place % kItems * kSplits + place % kStep / kItems;
  }
  INLINE static Words operand(Words codes, int split) {
    constexpr uint32_t kMask = ((1 << kBits) - 1) * (sizeof(Item) == 1 ? 0x01010101u : 0x00010001u);
    if (sizeof(Item) == 2 && split == kSplits - 1) return Words(Halves(codes) >> (16 - kBits));
    return codes >> kBits * split & kMask;
  }
  // `first` sums the first four of every eight activations, and `second` sums the others.
  INLINE static uint32_t offset(uint32_t first, uint32_t second) { return -kCentre * (first + second); }
  INLINE static Ints finish(Words sums) { return Ints(sums); }
};

// Pairs of 16-bit numbers, which every CPU can multiply.
template <int kBits>
struct HalfDot : Dot<kBits, kBits, int16_t> {
  INLINE static Words add(Words sums, Words codes, Words inputs) {
    return add_in_place(sums, dot_halves(codes, inputs));
  }
};

#if defined(__AVX2__)
// Twice as fast, for 4-bit weights. A 16-bit sum may wrap on the way, but it ends as 16 products of at most
// 16 * 127, which fit.
template <int kCodeBits>
struct BytePairDot : Dot<4, kCodeBits, int8_t> {
  using Widened = std::conditional_t<kCodeBits == 4, BytePairDot<8>, void>;
  INLINE static uint32_t offset(uint32_t first, uint32_t second) {
    return uint16_t(-BytePairDot::kCentre * first) | -BytePairDot::kCentre * second << 16;
  }
  INLINE static Words add(Words sums, Words codes, Words inputs) {
    return add_byte_pairs(sums, codes, inputs);
  }
  INLINE static Ints finish(Words sums) { return Ints(dot_halves(sums, Words{} + 0x00010001)); }
};
using PlainDot4 = BytePairDot<4>;
#else
using PlainDot4 = HalfDot<4>;
#endif

#if defined(HAS_BYTE_DOT)
// VNNI, or Arm's dot product. The latter takes signed codes, so an 8-bit one has its centre taken off first.
template <int kWeightBits, int kCodeBits = kWeightBits>
struct ByteDot : Dot<kWeightBits, kCodeBits, int8_t> {
  using Base = Dot<kWeightBits, kCodeBits, int8_t>;
  using Widened = std::conditional_t<kCodeBits == 4, ByteDot<4, 8>, void>;
  static constexpr bool kCentres = kByteDotIsSigned && kWeightBits == 8;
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
