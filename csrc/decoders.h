// Reads the columns of a panel as floats, for each encoding of a weight.
//
// A decoder reads a step of kStep columns, which is usually one cache line. `column(step, u)` then gives the
// codes of one of them, and `scales` gives what turns the codes of a group into values.
#pragma once

#include "packed12.h"
#include "weight.h"

namespace atomlike {

// Any of the three float types that a scale may have.
INLINE Vec load_scales(const Panels& scales, int panel, int g) {
  if (scales.type == Type::kBFloat16) return widen_bf16(scales.at<uint16_t>(panel, g));
  if (scales.type == Type::kFloat16) return widen_fp16(scales.at<uint16_t>(panel, g));
  return load(scales.at<float>(panel, g));
}

// Part p of the zero points of a panel's group.
template <int kBits>
INLINE Ints zero_points(const Weight& w, int panel, int g, int p) {
  constexpr int kMiddle = 1 << (kBits - 1);
  if (w.zero_mask) return kMiddle + (extend(w.scales.at<uint16_t>(panel, g) + p * kWidth) & w.zero_mask);
  return w.zeros ? extend(w.zeros.at<uint8_t>(panel, g) + p * kWidth) : Ints{} + kMiddle;
}

struct NoScales {
  INLINE Vec apply(Vec codes) const { return codes; }
};
struct Scales {
  Vec scale;
  INLINE Vec apply(Vec codes) const { return codes * scale; }
};
struct ScalesAndZeros {
  Vec scale, zero;
  INLINE Vec apply(Vec codes) const { return (codes - zero) * scale; }
};

struct Float32;

template <int kColumns>
struct Decoder {
  using Decoded = Float32;  // reads this encoding's weights once they have been decoded for many rows
  static constexpr int kStep = kColumns, kStepBytes = 64;
  static constexpr bool kOnlyLoads = false;  // whether a column takes no register but its own
  explicit Decoder(const Weight&) {}
  INLINE const char* step(const char* at) const { return at; }
  INLINE static NoScales scales(const Weight&, int, int) { return {}; }
  INLINE static Vec multiply_add(Vec input, Vec weights, Vec sums) {
    return fma_in_place(input, weights, sums);
  }
};

struct Float32 : Decoder<2> {
  using Decoder::Decoder;
  static constexpr int kStepBytes = 128;
  static constexpr bool kOnlyLoads = true;
  INLINE static Vec column(const char* step, int u) { return load_afresh(step + u * sizeof(Vec)); }
};

struct Float16 : Decoder<2> {
  using Decoder::Decoder;
  static constexpr bool kOnlyLoads = true;
  INLINE static Vec column(const char* step, int u) {
    return widen_fp16(reinterpret_cast<const uint16_t*>(step) + u * kLanes);
  }
};

struct BFloat16 : Decoder<2> {
  using Decoder::Decoder;
  static constexpr bool kOnlyLoads = true;
  INLINE static Vec pair(const char* step, int) { return load_afresh(step); }
  INLINE static Vec column(const char* step, int u) {
    return u ? second_of_pairs(pair(step, 0)) : first_of_pairs(pair(step, 0));
  }
};

struct Packed12 : Decoder<kBlockColumns> {
  using Decoded = BFloat16;
  static constexpr int kStepBytes = kPackedBlockBytes;
  explicit Packed12(const Weight& weight)
      : Decoder(weight), table(repeat_16_bytes(weight.high_bytes)), escapes(weight.escapes) {}
  INLINE ColumnPairs step(const char* at) const { return unpack12(at, table, escapes); }
  INLINE static Vec pair(const ColumnPairs& step, int u) { return u ? step.pairs[1] : step.pairs[0]; }
  INLINE static Vec column(const ColumnPairs& step, int u) {
    return u % 2 ? second_of_pairs(pair(step, u / 2)) : first_of_pairs(pair(step, u / 2));
  }

  Bytes table;
  const uint8_t* escapes;
};

struct Int8 : Decoder<4> {
  using Decoder::Decoder;
  INLINE static Vec column(const char* step, int u) {
    auto* codes = reinterpret_cast<const int8_t*>(step) + u * kLanes;
    return by_part([&](int p) { return to_floats(extend(codes + p * kWidth)); });
  }
  INLINE static Scales scales(const Weight& w, int panel, int g) { return {load_scales(w.scales, panel, g)}; }
};

struct Float8 : Int8 {
  using Int8::Int8;
  INLINE static Vec column(const char* step, int u) {
    return widen_fp8(reinterpret_cast<const uint8_t*>(step) + u * kLanes);
  }
};

// Part p of a column, where each lane's 32 bits hold a step of one output.
template <int kBits>
INLINE Ints bit_field(const char* step, int u, int p) {
  return Ints(read<Words>(step + p * sizeof(Words)) >> kBits * u & ((1 << kBits) - 1));
}

template <int kBits>
struct Unsigned : Decoder<32 / kBits> {
  using Decoder<32 / kBits>::Decoder;
  INLINE static Vec column(const char* step, int u) {
    return by_part([&](int p) { return to_floats(bit_field<kBits>(step, u, p)); });
  }
  INLINE static ScalesAndZeros scales(const Weight& w, int panel, int g) {
    if (w.g_idx) g = w.g_idx[g];
    return {load_scales(w.scales, panel, g),
            by_part([&](int p) { return to_floats(zero_points<kBits>(w, panel, g, p)); })};
  }
};

// MXFP4, whose scales are exponents, and NVFP4, whose scales are FP8 and have a scale of their own.
struct Float4 : Decoder<8> {
  using Decoder::Decoder;
  INLINE static Vec column(const char* step, int u) {
    return by_part([&](int p) { return widen_fp4(bit_field<4>(step, u, p)); });
  }
  INLINE static Scales scales(const Weight& w, int panel, int g) {
    const uint8_t* bytes = w.scales.at<uint8_t>(panel, g);
    if (w.row_scales) return {widen_fp8(bytes) * load(w.row_scales.at<float>(panel))};
    return {by_part([&](int p) { return Floats(extend(bytes + p * kWidth) << 23); })};
  }
};

template <class F>
void with_decoder(const Weight& weight, F f) {
  switch (weight.encoding) {
    case Encoding::kFloat32:
      return f(Float32(weight));
    case Encoding::kFloat16:
      return f(Float16(weight));
    case Encoding::kBFloat16:
      return f(BFloat16(weight));
    case Encoding::kPacked12:
      return f(Packed12(weight));
    case Encoding::kInt8:
      return f(Int8(weight));
    case Encoding::kFloat8:
      return f(Float8(weight));
    case Encoding::kUInt8:
      return f(Unsigned<8>(weight));
    case Encoding::kUInt4:
      return f(Unsigned<4>(weight));
    case Encoding::kFloat4:
      return f(Float4(weight));
  }
}

// Walks over columns `first` to `end`. It calls start_group(g) whenever another group begins, whole_step()
// for each step that lies inside a group, and one_column(k) for each other column.
template <int kStep, class StartGroup, class WholeStep, class OneColumn>
INLINE void walk_columns(int first, int end, int group, StartGroup start_group, WholeStep whole_step,
                         OneColumn one_column) {
  for (int k = first, g = first ? first / group : 0; k < end; ++g) {
    start_group(g);
    const int stop = std::min(end, (g + 1) * group);
    while (k < stop) {
      if (k % kStep == 0)
        for (int steps = (stop - k) / kStep; steps > 0; --steps, k += kStep) whole_step();
      if (kStep > 1 && k < stop) one_column(k++);
    }
  }
}

// Calls f(values) for each of columns `first` to `end` of a panel. `first` must begin a step.
template <class D, class F>
INLINE void each_column(const D decoder, const Weight& weight, int panel, int first, int end, F f) {
  const char* codes = weight.codes.at(panel) + first / D::kStep * D::kStepBytes;
  decltype(D::scales(weight, 0, 0)) scales;
  walk_columns<D::kStep>(
      first, end, weight.group, [&](int g) INLINED { scales = D::scales(weight, panel, g); },
      [&]() INLINED {
        auto step = decoder.step(codes);
        UNROLL for (int u = 0; u < D::kStep; ++u) f(scales.apply(D::column(step, u)));
        codes += D::kStepBytes;
      },
      [&](int k) INLINED {
        f(scales.apply(D::column(decoder.step(codes), k % D::kStep)));
        if ((k + 1) % D::kStep == 0) codes += D::kStepBytes;
      });
}

}  // namespace atomlike
