// A tile of four rows by one panel of 12-bit weights, for AVX2. A step that verifies three drafts has four
// rows.
//
// The tile takes 15 of the 16 registers, so the constants must be read from memory. GCC gives them registers
// and keeps a sum on the stack instead, which is a quarter slower, so the instructions are written out here.
// They compute what `unpack12` and the general tile do, in the same order.
#pragma once

#include "packed12.h"
#include "tiling.h"

namespace atomlike {

INLINE ColumnPairs unpack12_in_few_registers(const char* block, const Bytes& table, const uint8_t* escapes) {
  static const Words kNibbles = Words{} + 0x0f0f0f0f;
  const auto* bytes = reinterpret_cast<const __m256i_u*>(block);  // the codes, and two parts of low bytes
  Bytes high[kParts], spare;
  if (__builtin_expect(read<uint32_t>(block) == kEscaped, 0)) {
    const uint8_t* entry = escapes + int64_t(read<uint32_t>(block + 4)) * kBlockValues;
    UNROLL for (int p = 0; p < kParts; ++p) high[p] = read<Bytes>(entry + p * sizeof(Bytes));
  } else {
    asm volatile(
        "vmovdqu %3, %0; vpsrld $4, %0, %1; vpand %4, %0, %0; vpand %4, %1, %1;"
        "vmovdqu %5, %2; vpshufb %0, %2, %0; vpshufb %1, %2, %1"
        : "=&x"(high[0]), "=&x"(high[1]), "=&x"(spare)
        : "m"(bytes[0]), "m"(kNibbles), "m"(table));
  }
  ColumnPairs out;
  UNROLL for (int p = 0; p < kParts; ++p) {
    Floats earlier, later;
    asm volatile("vmovdqu %2, %0; vpunpckhbw %3, %0, %1; vpunpcklbw %3, %0, %0"
                 : "=&x"(earlier), "=&x"(later)
                 : "m"(bytes[1 + p]), "x"(high[p]));
    out.pairs[0].part[p] = earlier, out.pairs[1].part[p] = later;
  }
  return out;
}

// The weight's columns must be whole blocks.
[[gnu::noinline]] inline void four_rows_tile(const Product& p, int row, int panel, Prefetch ahead) {
  static const Words kSecondOfPair = Words{} + 0xffff0000;
  const Weight& w = p.weight;
  const Bytes table = repeat_16_bytes(w.high_bytes);
  const int64_t x_stride = p.x_stride;
  const char* codes = w.codes.at(panel);
  Vec sums[4][1] = {};
  for (const float *x = p.x + row * x_stride, *end = x + w.k; x < end; x += kBlockColumns) {
    ahead.fetch<kTileRows, 1, 2>();
    const ColumnPairs block = unpack12_in_few_registers(codes, table, w.escapes);
    codes += kPackedBlockBytes;
    UNROLL for (int u = 0; u < kBlockColumns; ++u) {
      const Vec weights = by_part([&](int part) INLINED {
        Floats column, pair = block.pairs[u / 2].part[part];
        if (u % 2)
          asm volatile("vpand %2, %1, %0" : "=x"(column) : "x"(pair), "m"(kSecondOfPair));
        else
          asm volatile("vpslld $16, %1, %0" : "=x"(column) : "x"(pair));
        return column;
      });
      UNROLL for (int i = 0; i < 4; ++i) {
        Floats low = sums[i][0].part[0], high = sums[i][0].part[1], input;
        asm volatile("vbroadcastss %3, %2; vfmadd231ps %4, %2, %0; vfmadd231ps %5, %2, %1"
                     : "+x"(low), "+x"(high), "=&x"(input)
                     : "m"(x[i * x_stride + u]), "x"(weights.part[0]), "x"(weights.part[1]));
        sums[i][0].part[0] = low, sums[i][0].part[1] = high;
      }
    }
  }
  store_tile(p, row, {panel, 1, 1}, sums);
}

}  // namespace atomlike
