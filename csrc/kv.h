// The types that a KV cache can hold.
#pragma once

#include "task.h"
#include "vec.h"

namespace atomlike {

// Rounds to the nearest value of a small float type, ties to even, saturating at `kLargest`.
template <int kExponentBits, int kMantissaBits, int kLargest>
uint32_t narrow_small_float(float value) {
  constexpr int kBias = (1 << (kExponentBits - 1)) - 1, kSign = kExponentBits + kMantissaBits;
  constexpr int kDropped = 23 - kMantissaBits;
  if (std::isnan(value)) return (1 << kSign) - 1;
  float size = std::min(std::fabs(value), float(kLargest));
  uint32_t bits = read<uint32_t>(&size) - ((127 - kBias) << 23);
  uint32_t code = size < 2.f / (1 << kBias)
                      ? uint32_t(std::nearbyint(size * (1 << (kBias + kMantissaBits - 1))))
                      : (bits + (1 << (kDropped - 1)) - 1 + (bits >> kDropped & 1)) >> kDropped;
  return code | uint32_t(std::signbit(value)) << kSign;
}

struct KvFloat32 {
  using Item = float;
  INLINE static Vec widen(const Item* from) { return load(from); }
  static Item narrow(float value) { return value; }
};
struct KvBFloat16 {
  using Item = uint16_t;
  INLINE static Vec widen(const Item* from) { return widen_bf16(from); }
  static Item narrow(float value) {
    uint32_t bits = read<uint32_t>(&value);
    return std::isnan(value) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  }
};
struct KvFloat16 {
  using Item = uint16_t;
  INLINE static Vec widen(const Item* from) { return widen_fp16(from); }
  static Item narrow(float value) { return narrow_small_float<5, 10, 65504>(value); }
};
struct KvFloat8 {
  using Item = uint8_t;
  INLINE static Vec widen(const Item* from) { return widen_fp8(from); }
  static Item narrow(float value) { return narrow_small_float<4, 3, 448>(value); }
};

template <class Kv>
INLINE Vec widen(const typename Kv::Item* from, int count) {
  if (count >= kLanes) return Kv::widen(from);
  typename Kv::Item lanes[kLanes] = {};
  std::copy_n(from, count, lanes);
  return Kv::widen(lanes);
}

template <class F>
void with_kv_type(Type type, F f) {
  switch (type) {
    case Type::kBFloat16:
      return f(KvBFloat16());
    case Type::kFloat16:
      return f(KvFloat16());
    case Type::kFloat8:
      return f(KvFloat8());
    default:
      return f(KvFloat32());
  }
}

inline void write_entry(const float* values, const View& cache, int slot, int head = 0) {
  with_kv_type(cache.type, [&](auto kv) {
    using Kv = decltype(kv);
    auto* to = cache.at<typename Kv::Item>(slot / cache.shape[1], slot % cache.shape[1], head);
    for (int i = 0, head_dim = cache.width(); i < head_dim; ++i) to[i] = Kv::narrow(values[i]);
  });
}

}  // namespace atomlike
