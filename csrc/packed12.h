// bfloat16 weights in 12 bits, without loss.
//
// A value's high byte has its sign and most of its exponent, and one weight uses few such bytes. So the low
// byte is kept, and the high byte is looked up in the weight's table of 16 by a 4-bit code. A block is four
// columns of a panel, which is 64 values: 32 bytes of codes, and then the 64 low bytes. Value i has its code
// in byte i % 32, in the low half if i < 32. Values 16 q to 16 q + 15 belong to outputs 4 q to 4 q + 3: first
// columns 0 and 1 of each of those, and then columns 2 and 3 of each.
//
// If any high byte of a block is not in the table, all 64 are kept among the weight's escapes. The codes then
// begin with kEscaped and the index of that entry.
#pragma once

#include "bytes.h"

namespace atomlike {

constexpr int kBlockColumns = 4, kBlockValues = kBlockColumns * kLanes;
constexpr int kCodeBytes = kBlockValues / 2, kPackedBlockBytes = kCodeBytes + kBlockValues;
constexpr uint32_t kEscaped = 0xffffffff;

// Columns 0 and 1, and columns 2 and 3. Each lane has the earlier column in its low half.
struct ColumnPairs {
  Vec pairs[2];
};

INLINE ColumnPairs unpack12(const char* block, Bytes table, const uint8_t* escapes) {
  Bytes high[kParts];
  if (__builtin_expect(read<uint32_t>(block) == kEscaped, 0)) {
    const uint8_t* entry = escapes + int64_t(read<uint32_t>(block + 4)) * kBlockValues;
    for (int ahead : {8, 12}) prefetch(entry + ahead * kBlockValues);  // later panels have later entries
    UNROLL for (int p = 0; p < kParts; ++p) high[p] = read<Bytes>(entry + p * sizeof(Bytes));
  } else {
    UNROLL for (int p = 0; p < kParts; ++p) high[p] = look_up(table, nibbles_of_32_bytes(block, p));
  }
  auto low = [&](int p) { return read<Bytes>(block + kCodeBytes + p * sizeof(Bytes)); };
  return {by_part([&](int p) { return Floats(zip_bytes<0>(low(p), high[p])); }),
          by_part([&](int p) { return Floats(zip_bytes<1>(low(p), high[p])); })};
}

}  // namespace atomlike
