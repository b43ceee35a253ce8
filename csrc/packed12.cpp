// Packs a bfloat16 matrix into the blocks that packed12.h describes.
#include "packed12.h"

#include "task.h"

namespace atomlike {
namespace {

// Its "rows" are the panels.
struct Pack12 : RowTask {
  explicit Pack12(const Call& call)
      : values(call.any("values")),
        out(call.any("out")),
        table(call.any("high_bytes").at<uint8_t>()),
        escapes(call.any("escapes").at<uint8_t>()),
        num_escapes(call.ints("num_escapes").at<int32_t>()) {}

  int64_t work_per_row() const override { return values.width() * kLanes; }
  void run_row(int panel, Scratch&) override {
    const int k = values.width();
    uint8_t* block = out.at<uint8_t>(panel);
    for (int first = 0; first < k; first += 2 * kLanes) {
      alignas(64) float pairs[kLanes * kLanes];
      transpose([&](int i) INLINED { return read_pairs(panel * kLanes + i, first); }, pairs);
      for (int at = 0; at < 2 * kLanes && first + at < k; at += kBlockColumns, block += kPackedBlockBytes)
        pack_block(pairs + at / 2 * kLanes, block);
    }
  }

  // 32 values of a row. What lies outside the matrix reads as a value that needs no escape.
  INLINE Vec read_pairs(int row, int first) const {
    int count = row < values.shape[0] ? std::min(2 * kLanes, values.width() - first) : 0;
    if (count == 2 * kLanes) return load_pairs(values.at<uint16_t>(row, first));
    uint16_t padded[2 * kLanes];
    for (int i = 0; i < 2 * kLanes; ++i)
      padded[i] = i < count ? *values.at<uint16_t>(row, first + i) : table[0] << 8;
    return load_pairs(padded);
  }

  void pack_block(const float* pairs, uint8_t* block) const {
    Bytes high[kParts], codes[kParts];
    UNROLL for (int p = 0; p < kParts; ++p) {
      Bytes a = read<Bytes>(pairs + p * kWidth), b = read<Bytes>(pairs + kLanes + p * kWidth);
      Bytes low = unzip_bytes<0>(a, b);
      std::memcpy(block + kCodeBytes + p * sizeof low, &low, sizeof low);
      high[p] = unzip_bytes<1>(a, b);
      codes[p] = Bytes{} + kNoCode;
      UNROLL for (uint8_t code = 0; code < 16; ++code) codes[p] =
          high[p] == table[code] ? Bytes{} + code : codes[p];
    }
    auto* code = reinterpret_cast<const uint8_t*>(codes);
    uint8_t seen = 0;
    for (int i = 0; i < kCodeBytes; ++i) {
      block[i] = code[i] | code[kCodeBytes + i] << 4;
      seen |= code[i] | code[kCodeBytes + i];
    }
    if (seen < kNoCode && read<uint32_t>(block) != kEscaped) return;
    const uint32_t header[] = {kEscaped, uint32_t(__atomic_fetch_add(num_escapes, 1, __ATOMIC_RELAXED))};
    std::memcpy(block, header, sizeof header);
    std::memcpy(escapes + int64_t(header[1]) * kBlockValues, high, kBlockValues);
  }

  static constexpr uint8_t kNoCode = 16;
  View values, out;
  const uint8_t* table;
  uint8_t* escapes;
  int32_t* num_escapes;
};
REGISTER_OP(pack12, Pack12);

}  // namespace
}  // namespace atomlike
