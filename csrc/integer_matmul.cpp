// Products of 4-bit and 8-bit weights with activations that are rounded to 8 bits.
//
// Each group of a row is rounded by itself, so a row's result does not depend on the batch. A group's sum is
// an exact integer, and the groups are scaled and added in order.
#include "decoders.h"
#include "integer_dots.h"
#include "tiling.h"

namespace atomlike {
namespace {

constexpr int kMostInputs = 64;  // in a group

// `Product::rounded` is [groups][rows] of these, so that a tile finds all its rows at fixed offsets.
template <class D>
struct RoundedGroup {
  typename D::Item values[kMostInputs];
  float scale, sum;
  uint32_t offset, unused;
};

int input_groups(const Weight& weight) { return (weight.k - 1) / weight.input_group + 1; }

template <class D>
int64_t rounded_floats(const Weight& weight) {
  return input_groups(weight) * sizeof(RoundedGroup<D>) / sizeof(float);
}

// Writes the low bits of each lane, in the order that D wants.
template <class D, size_t... kPlace>
INLINE void store_items(typename D::Item* to, Vec lanes, std::index_sequence<kPlace...>) {
  typedef typename D::Item Items __attribute__((vector_size(kLanes * sizeof(*to))));
  Items items = narrow<Items>(lanes);
#if defined(__clang__)
  items = __builtin_shufflevector(items, items, D::source(kPlace)...);
#else
  items = __builtin_shuffle(items, Items{D::source(kPlace)...});
#endif
  std::memcpy(to, &items, sizeof items);
}

template <class D>
INLINE void round_group(const float* x, int count, RoundedGroup<D>& out) {
  constexpr int kVecs = kMostInputs / kLanes;
  Vec values[kVecs], sizes = splat(0), sums = splat(0);
  UNROLL for (int v = 0; v < kVecs; ++v) {
    values[v] = load(x + v * kLanes, count - v * kLanes);
    sizes = max(sizes, abs(values[v]));
  }
  const float size = largest(sizes), scale = size < 1e-30f ? 0 : size / 127, inverse = scale ? 127 / size : 0;
  UNROLL for (int v = 0; v < kVecs; ++v) {
    Vec shifted = values[v] * inverse + kRounder;
    store_items<D>(out.values + v * kLanes, shifted, std::make_index_sequence<kLanes>());
    sums = sums + (shifted - kRounder);
  }
  auto integer = [](float value) {
    const float shifted = value + kRounder;
    return read<uint32_t>(&shifted) - read<uint32_t>(&kRounder);
  };
  const auto [first, second] = sums_of_alternate_quads(sums);
  out.sum = first + second;
  out.scale = scale + 0 * out.sum;  // NaN if an activation is not finite, so that the outputs are too
  out.offset = D::offset(integer(first), integer(second));
}

template <class D>
void round_row(const Product& p, int row) {
  const float* x = p.x + row * p.x_stride;
  auto* out = reinterpret_cast<RoundedGroup<D>*>(p.rounded) + row;
  for (int k = 0, end = p.weight.k, size = p.weight.input_group, rows = p.rows; k < end;
       k += size, out += rows) {
    if (size == kMostInputs && k + size <= end)
      round_group(x + k, kMostInputs, *out);
    else
      round_group(x + k, std::min(size, end - k), *out);
  }
}

// Calls f(row, panel, part) for each register of a tile's sums.
template <int kRows, int kPanels, class F>
INLINE void each_register(F f) {
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int j = 0; j < kPanels; ++j) { UNROLL for (int q = 0; q < kParts; ++q) f(i, j, q); }
  }
}

template <class D>
struct IntegerKernel {
  using Shapes = std::conditional_t<kAccumulators >= 24, TileShapes<24, 6, 8>, TileShapes<4, 4, 4>>;
  static constexpr int kStepBytes = 64;

  template <int kRows, int kPanels>
  static void tile(const Product& p, int row, int panel, Prefetch ahead) {
    const Weight& w = p.weight;
    const int64_t panel_bytes = w.codes.bytes;
    const char* codes = w.codes.at(panel);
    const auto* x = reinterpret_cast<const RoundedGroup<D>*>(p.rounded) + row;
    const int size = w.input_group, steps = size / D::kStep;
    Vec sums[kRows][kPanels] = {};
    ScalesAndZeros scales[kPanels];
    for (int k = 0, g = 0, g_end = 0; k < w.k; k += size, x += p.rows) {
      if (k >= g_end) {
        read_scales(w, panel, g++, scales);
        g_end += w.group;
      }
      // The integer sums need the registers, and the compiler would rather spill those.
      if (kRows * kPanels > Shapes::kMostSums / 2) asm("" : "+m"(sums), "+m"(scales));
      Words dots[kRows][kPanels][kParts];
      each_register<kRows, kPanels>([&](int i, int j, int q)
                                        INLINED { dots[i][j][q] = Words{} + x[i].offset; });
      const char *inputs = reinterpret_cast<const char*>(x->values), *end = codes + steps * kStepBytes;
      if (kRows <= kFewRows) ahead.turn_if_due<kPanels>();
      do {
        ahead.fetch<kPanels, 1>();
        UNROLL for (int split = 0; split < D::kSplits; ++split, inputs += 4) {
          each_register<kRows, kPanels>([&](int i, int j, int q) INLINED {
            Words operand = D::operand(read<Words>(codes + j * panel_bytes + q * sizeof(Words)), split);
            dots[i][j][q] = D::add(dots[i][j][q], operand, Words{} + read<uint32_t>(inputs + i * sizeof *x));
            pin(dots[i][j][q]);
          });
        }
      } while ((codes += kStepBytes) < end);
      each_register<kRows, kPanels>([&](int i, int j, int q) INLINED {
        Floats dot = to_floats(D::finish(dots[i][j][q]));
        if (D::kBits == 4) dot = fma(scales[j].zero.part[q], fill(x[i].sum), dot);
        sums[i][j].part[q] = fma(dot, scales[j].scale.part[q] * x[i].scale, sums[i][j].part[q]);
      });
    }
    store_tile(p, row, panel, sums);
  }

  // Here `zero` is how far the zero point lies below the middle code. Only 4-bit weights have zero points.
  template <int kPanels>
  INLINE static void read_scales(const Weight& w, int panel, int g, ScalesAndZeros (&scales)[kPanels]) {
    UNROLL for (int j = 0; j < kPanels; ++j) {
      prefetch(w.scales.at(panel + kPanels + j, g * size_of(w.scales.type)));
      scales[j].scale = load_scales(w.scales, panel + j, g);
    }
    UNROLL for (int j = 0; D::kBits == 4 && j < kPanels; ++j) {
      prefetch(w.zeros.at(panel + kPanels + j, g));
      scales[j].zero = w.zeros ? splat(D::kMiddle) - load_zeros(w.zeros, panel + j, g) : splat(0);
    }
  }
};

template <class D>
void multiply(const Product& p, int first, int end, const Tuning& tuning, Scratch&) {
  multiply_in_place<IntegerKernel<D>>(p, first, end, tuning);
}

template <class D>
constexpr ProductKernels kKernels = {rounded_floats<D>, round_row<D>, IntegerKernel<D>::Shapes::strip_panels,
                                     multiply<D>};

}  // namespace

const ProductKernels& integer_kernels(const Weight& weight, [[maybe_unused]] const Tuning& tuning) {
  const bool four_bits = weight.encoding == Encoding::kUInt4;
#if defined(HAS_BYTE_DOT)
  static const bool available = cpu_has_byte_dot();
  if (available && tuning.byte_dots) return four_bits ? kKernels<ByteDot<4>> : kKernels<ByteDot<8>>;
#endif
  return four_bits ? kKernels<PlainDot4> : kKernels<HalfDot<8>>;
}

}  // namespace atomlike
