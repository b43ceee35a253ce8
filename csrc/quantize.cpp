// Rounds a matrix to 4 or 8 bits, searching for each group's scale and zero point.
//
// Each lane tries one candidate. Nothing here is fused or reordered, so every CPU makes the same weights.
#include "kv.h"
#include "rowmath.h"

namespace atomlike {
namespace {

constexpr int kLargestGroup = 64;

INLINE Vec rounded(Vec v) { return v + kRounder - kRounder; }

// Sixteen bfloat16 scales, with their zero points.
struct Candidates {
  uint16_t scales[kLanes];
  float zeros[kLanes];
};

// Neighbouring scales around the one that just covers the range. One of them usually lies closer to the
// values.
Candidates candidates_8_bits(float low, float high) {
  Candidates out;
  const uint16_t first = KvBFloat16::narrow(std::max(high, -low) / 127.5f);
  for (int i = 0; i < kLanes; ++i) out.scales[i] = first + i, out.zeros[i] = 128;
  return out;
}

// Two zero points, each with eight scales of which most clip the range a little. A scale's two lowest bits
// say which of 8 to 11 is the zero point. For a range that leans the other way, the scale is negative.
Candidates candidates_4_bits(float low, float high) {
  Candidates out;
  const int below = std::clamp(int(15 * -low / (high - low)), 4, 10);
  for (int half = 0; half < 2; ++half) {
    const int steps_down = below + half, steps_up = 15 - steps_down, zero = std::max(steps_down, steps_up);
    const int covering = KvBFloat16::narrow(std::max(-low / steps_down, high / steps_up)) / 4;
    const int smallest = (steps_down < steps_up) << 15 | (covering - 5) << 2 | (zero - 8);
    for (int i = 0; i < 8; ++i) out.scales[8 * half + i] = smallest + 4 * i, out.zeros[8 * half + i] = zero;
  }
  return out;
}

// The candidate with the least squared error. An error counts for more in a weight that is large for its
// group, because in trained models such weights tend to meet large activations.
int best_candidate(const Candidates& candidates, const float* values, int count, float size, float top) {
  const Vec scales = widen_bf16(candidates.scales) / size, inverse = splat(1) / scales;
  const Vec lowest = splat(0) - load(candidates.zeros), highest = lowest + top;
  float relative[kLargestGroup],
      squares[kLargestGroup];  // within 1, so that no square leaves float32's range
  Vec total = splat(0), errors = splat(0);
  for (int at = 0; at < count; at += kLanes) {
    Vec some = load(values + at) / size;
    store(relative + at, some);
    store(squares + at, some * some);
    total = total + some * some;
  }
  const float floor = 2 * sum(total) / count;
  for (int i = 0; i < count; ++i) {
    Vec error = min(max(rounded(inverse * relative[i]), lowest), highest) * scales - relative[i];
    errors = errors + error * error * (floor + squares[i]);
  }
  const Vec least = splat(-largest(splat(0) - errors));
  return -largest(if_less(least, errors, splat(-kLanes), splat(0) - lane_numbers()));
}

struct Quantize : RowTask {
  explicit Quantize(const Call& call)
      : values(call.any("values")),
        codes(call.any("codes")),
        scales(call.any("scale")),
        group(call.number("group")),
        four_bits(codes.type == Type::kUInt8) {}

  int64_t work_per_row() const override { return values.width(); }
  void run_row(int row, Scratch&) override {
    for (int first = 0; first < values.width(); first += group) {
      const int count = std::min(group, values.width() - first);
      float some[kLargestGroup] = {};
      with_kv_type(values.type, [&](auto type) {
        using T = decltype(type);
        each_vec(count, [&](int at, int n) {
          store(some + at, widen<T>(values.at<typename T::Item>(row, first + at), n));
        });
      });
      uint8_t code[kLargestGroup];
      *scales.at<uint16_t>(row, first / group) = quantize_group(some, code);
      uint8_t* to = codes.at<uint8_t>(row, four_bits ? first / 2 : first);
      if (four_bits)
        for (int i = 0; i < count / 2; ++i) to[i] = code[2 * i] | code[2 * i + 1] << 4;
      else
        for (int i = 0; i < count; ++i) to[i] = code[i] - 128;
    }
  }

  // Writes unsigned codes, and returns the scale. That is NaN if a value is not finite.
  uint16_t quantize_group(const float* some, uint8_t* code) const {
    Vec highs = splat(0), lows = splat(0), nan_check = splat(0);
    for (int at = 0; at < group; at += kLanes) {
      highs = max(highs, load(some + at));
      lows = max(lows, splat(0) - load(some + at));
      nan_check = nan_check + load(some + at) * 0;
    }
    const float high = largest(highs), low = -largest(lows), size = std::max(high, -low);
    const bool is_finite = sum(nan_check) == 0 && size < 1e37f;
    if (!is_finite || size < 1e-30f) {
      std::fill_n(code, group, four_bits ? 8 : 128);
      return KvBFloat16::narrow(is_finite ? 0 : NAN);
    }
    const Candidates candidates = four_bits ? candidates_4_bits(low, high) : candidates_8_bits(low, high);
    const float top = four_bits ? 15 : 255;
    const int best = best_candidate(candidates, some, group, size, top);
    const uint32_t bits = uint32_t(candidates.scales[best]) << 16;
    for (int at = 0; at < group; at += kLanes) {
      using Codes = uint8_t __attribute__((vector_size(kLanes)));
      Vec steps = rounded(load(some + at) / read<float>(&bits)) + candidates.zeros[best];
      const Codes narrowed = narrow<Codes>(min(max(steps, splat(0)), splat(top)) + kRounder);
      std::memcpy(code + at, &narrowed, sizeof narrowed);
    }
    return candidates.scales[best];
  }

  View values, codes, scales;
  int group;
  bool four_bits;
};
REGISTER_OP(quantize, Quantize);

}  // namespace
}  // namespace atomlike
