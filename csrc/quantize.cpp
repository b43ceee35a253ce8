// Rounds a matrix to 4 or 8 bits, searching for each group's scale and zero point.
//
// Each lane tries one candidate: it rounds the group, and fits the scale that suits those codes best. Nothing
// here is fused or reordered, so every CPU makes the same weights.
#include "kv.h"
#include "rowmath.h"

namespace atomlike {
namespace {

constexpr int kGroup = 64;

INLINE Vec rounded(Vec v) { return v + kRounder - kRounder; }

struct Grid {
  float scale;
  int zero;
};

// Of 16 grids, the one that leaves the least squared error. Codes run from 0 to `top`.
Grid best_grid(const float* values, Vec inverse_scales, Vec zeros, float top) {
  const Vec lowest = splat(0) - zeros, highest = splat(top) - zeros;
  Vec cross = splat(0), squares = splat(0);
  for (int i = 0; i < kGroup; ++i) {
    Vec steps = min(max(rounded(inverse_scales * values[i]), lowest), highest);
    cross = cross + steps * values[i];
    squares = squares + steps * steps;
  }
  float scales[kLanes], explained[kLanes], zero[kLanes];
  store(scales, cross / max(squares, splat(1)));
  store(explained, load(scales) * cross);
  store(zero, zeros);
  int best = std::max_element(explained, explained + kLanes) - explained;
  return {scales[best], int(zero[best])};
}

// With so few codes it pays to clip the ends of the range. Eight widths are tried, each with two zero points.
Grid search_4_bits(const float* values, float low, float high) {
  Vec width = rounded(lane_numbers() * 0.5f - 0.25f), odd = lane_numbers() - width * 2;
  Vec inverse_scales = (width * 0.4f + 14.4f) / (high - low);
  Vec zeros = rounded(splat(7) - inverse_scales * ((high + low) / 2)) + odd;
  return best_grid(values, inverse_scales, min(max(zeros, splat(0)), splat(15)), 15);
}

// Here the search only finds a grid that happens to lie close to the values. Its scales are bfloat16 values
// already, because rounding one afterwards would move the outer codes by half a step.
Grid search_8_bits(const float* values, float size) {
  float inverse_scales[kLanes];
  const uint16_t first = KvBFloat16::narrow(size / 127.5f);
  for (int i = 0; i < kLanes; ++i) {
    const uint32_t bits = uint32_t(first + i) << 16;
    inverse_scales[i] = 1 / read<float>(&bits);
  }
  return best_grid(values, load(inverse_scales), splat(128), 255);
}

struct Quantize : RowTask {
  explicit Quantize(const Call& call)
      : values(call.any("values")),
        codes(call.any("codes")),
        scales(call.any("scale")),
        zeros(call.any("zeros")) {}

  int64_t work_per_row() const override { return values.width(); }
  void run_row(int row, Scratch&) override {
    for (int first = 0; first < values.width(); first += kGroup) {
      const int count = std::min(kGroup, values.width() - first);
      float group[kGroup] = {};
      with_kv_type(values.type, [&](auto type) {
        using T = decltype(type);
        each_vec(count, [&](int at, int n) {
          store(group + at, widen<T>(values.at<typename T::Item>(row, first + at), n));
        });
      });
      quantize_group(group, row, first, count);
    }
  }

  void quantize_group(float* group, int row, int first, int count) const {
    Vec highs = splat(0), lows = splat(0), nan_check = splat(0);
    for (int at = 0; at < kGroup; at += kLanes) {
      highs = max(highs, load(group + at));
      lows = max(lows, splat(0) - load(group + at));
      nan_check = nan_check + load(group + at) * 0;
    }
    const float high = largest(highs), low = -largest(lows), size = std::max(high, -low);
    const float top = zeros ? 15 : 255;
    // Scaling by a power of two is exact, and keeps the squares of very small or large weights in range.
    float unit = 0;
    Grid grid = {0, zeros ? 8 : 128};
    if (size > 1e-30f && sum(nan_check) == 0) {
      const uint32_t exponent = read<uint32_t>(&size) & 0x7f800000;
      unit = read<float>(&exponent);
      scale_row(group, 1 / unit, group, kGroup);
      grid = zeros ? search_4_bits(group, low / unit, high / unit) : search_8_bits(group, size / unit);
    }
    const uint32_t bits = uint32_t(KvBFloat16::narrow(grid.scale)) << 16;
    const float scale = read<float>(&bits), inverse = scale ? 1 / scale : 0;
    *scales.at<uint16_t>(row, first / kGroup) = KvBFloat16::narrow(scale * unit + sum(nan_check));
    uint8_t code[kGroup];
    for (int at = 0; at < kGroup; at += kLanes) {
      using Codes = uint8_t __attribute__((vector_size(kLanes)));
      Vec steps = min(max(rounded(load(group + at) * inverse) + grid.zero, splat(0)), splat(top));
      const Codes some = narrow<Codes>(steps + kRounder);
      std::memcpy(code + at, &some, sizeof some);
    }
    uint8_t* to = codes.at<uint8_t>(row, zeros ? first / 2 : first);
    if (zeros) {
      *zeros.at<uint8_t>(row, first / kGroup) = grid.zero;
      for (int i = 0; i < count / 2; ++i) to[i] = code[2 * i] | code[2 * i + 1] << 4;
    } else {
      for (int i = 0; i < count; ++i) to[i] = code[i] - 128;
    }
  }

  View values, codes, scales, zeros;  // only 4-bit codes have zeros
};
REGISTER_OP(quantize, Quantize);

}  // namespace
}  // namespace atomlike
