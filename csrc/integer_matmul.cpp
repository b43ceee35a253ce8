// Products of 4-bit and 8-bit weights with activations that are rounded to 8 bits.
//
// Each group of a row is rounded by itself, so a row's result does not depend on the batch. A group's sum is
// an exact integer, and the groups are scaled and added in order.
#include "decoders.h"
#include "integer_dots.h"
#include "tiling.h"

namespace atomlike {
namespace {

// `Product::rounded` is [groups][rows] of these, so that a tile finds all its rows at fixed offsets.
template <class D>
struct RoundedGroup {
  typename D::Item values[D::kGroup];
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

// Leaves the inverse of the scale in `sum`, for `round_group`.
template <class D>
INLINE void choose_scale(const float* x, int count, RoundedGroup<D>& out) {
  Vec sizes = splat(0);
  UNROLL for (int at = 0; at < D::kGroup; at += kLanes) sizes = max(sizes, abs(load(x + at, count - at)));
  const float size = largest(sizes);
  out.scale = size < 1e-30f ? 0 : size / 127;
  out.sum = size < 1e-30f ? 0 : 127 / size;
}

template <class D>
INLINE void round_group(const float* x, int count, RoundedGroup<D>& out) {
  const float inverse = out.sum;
  Vec sums = splat(0);
  UNROLL for (int at = 0; at < D::kGroup; at += kLanes) {
    Vec shifted = load(x + at, count - at) * inverse + kRounder;
    store_items<D>(out.values + at, shifted, std::make_index_sequence<kLanes>());
    sums = sums + (shifted - kRounder);
  }
  auto integer = [](float value) {
    const float shifted = value + kRounder;
    return read<uint32_t>(&shifted) - read<uint32_t>(&kRounder);
  };
  const auto [first, second] = sums_of_alternate_quads(sums);
  out.sum = first + second;
  out.scale += 0 * out.sum;  // NaN if an activation is not finite, so that the outputs are too
  out.offset = D::offset(integer(first), integer(second));
}

// Each pass is one long chain of dependent instructions. Kept apart, those of several groups overlap.
template <class D>
void round_row(const Product& p, int row) {
  const float* x = p.x + row * p.x_stride;
  const int end = p.weight.k, size = p.weight.input_group, rows = p.rows;
  auto each_group = [&](auto pass) INLINED {
    auto* out = reinterpret_cast<RoundedGroup<D>*>(p.rounded) + row;
    int k = 0;
    for (; size == D::kGroup && k + size <= end; k += size, out += rows) pass(x + k, D::kGroup, *out);
    for (; k < end; k += size, out += rows) pass(x + k, std::min(size, end - k), *out);
  };
  each_group([](const float* some, int count, auto& out) INLINED { choose_scale(some, count, out); });
  each_group([](const float* some, int count, auto& out) INLINED { round_group(some, count, out); });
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
  static constexpr bool kWidens =
      !std::is_void_v<typename D::Widened>;  // when there are more than a few rows
  using Shapes = std::conditional_t<kManyRegisters && !kWidens, FullShapes, FewRowShapes>;
  static constexpr int kStepBytes = 64;
  static constexpr int kStepsAtOnce = 8 / D::kStep;  // a group is a multiple of 8 inputs

  template <int kRows, int kPanels>
  static void tile(const Product& p, int row, int panel, int spacing, const Prefetch& wanted) {
    const PanelSet strip = {panel, kPanels, kRows <= kFewRows ? spacing : 1};
    constexpr bool kManyPasses =
        kRows > kFewRows && kRows <= kTileRows;  // as a rule, and so little to prefetch
    Prefetch ahead = {wanted.next, wanted.panel_bytes, wanted.step, wanted.to_l1};
    if (kRows >= kFewRows && strip.spacing == 1) prefetch_outputs<kRows, kPanels>(p, row, panel);
    const Weight& w = p.weight;
    const int64_t panel_bytes = strip.spacing * w.codes.bytes;
    const char* codes = w.codes.at(panel);
    const auto* x = reinterpret_cast<const RoundedGroup<D>*>(p.rounded) + row;
    const int size = w.input_group, steps = unsigned(size) / D::kStep;
    Vec sums[kRows][kPanels] = {};
    ScalesAndZeros scales[kPanels];
    for (int k = 0, g = 0, g_end = 0; k < w.k; k += size, x += p.rows) {
      if (k >= g_end) {
        read_scales(w, strip, g++, scales);
        g_end += w.group;
      }
      // The integer sums need the registers, and the compiler would rather spill those.
      if (kRows * kPanels * 2 > kAccumulators) asm("" : "+m"(sums), "+m"(scales));
      Words dots[kRows][kPanels][kParts];
      each_register<kRows, kPanels>([&](int i, int j, int q)
                                        INLINED { dots[i][j][q] = Words{} + x[i].offset; });
      const char* inputs = reinterpret_cast<const char*>(x->values);
      if (kManyPasses) ahead.fetch_steps<kPanels>(steps);
      int left = steps;
      do {
        UNROLL for (int step = 0; step < kStepsAtOnce; ++step, codes += kStepBytes) {
          if (!kManyPasses) ahead.fetch<kRows, kPanels, 1>();
          UNROLL for (int split = 0; split < D::kSplits; ++split, inputs += 4) {
            each_register<kRows, kPanels>([&](int i, int j, int q) INLINED {
              Words operand = D::operand(read<Words>(codes + j * panel_bytes + q * sizeof(Words)), split);
              dots[i][j][q] =
                  D::add(dots[i][j][q], operand, Words{} + read<uint32_t>(inputs + i * sizeof *x));
            });
          }
        }
      } while ((left -= kStepsAtOnce) > 0);
      each_register<kRows, kPanels>([&](int i, int j, int q) INLINED {
        Floats dot = to_floats(D::finish(dots[i][j][q]));
        if (D::kBits == 4) dot = fma(scales[j].zero.part[q], fill(x[i].sum), dot);
        sums[i][j].part[q] = fma(dot, scales[j].scale.part[q] * x[i].scale, sums[i][j].part[q]);
      });
    }
    store_tile(p, row, strip, sums);
  }

  // Here `zero` is how far the zero point lies below the centre. Only 4-bit codes need it.
  template <int kPanels>
  INLINE static void read_scales(const Weight& w, PanelSet strip, int g, ScalesAndZeros (&scales)[kPanels]) {
    const int64_t stride = strip.spacing * w.scales.bytes;
    const int64_t to_next_strip = (strip.spacing == 1 ? kPanels : 1) * w.scales.bytes;
    if (w.scales.type == Type::kBFloat16) {  // as the formats of --quantization have them
      const char* first = w.scales.at(strip.first, 2 * g);
      UNROLL for (int j = 0; j < kPanels; ++j) {
        prefetch(first + j * stride + to_next_strip);
        scales[j].scale = widen_bf16(reinterpret_cast<const uint16_t*>(first + j * stride));
      }
    } else {
      UNROLL for (int j = 0; j < kPanels; ++j) scales[j].scale = load_scales(w.scales, strip[j], g);
    }
    if (D::kBits != 4) return;
    if (w.zero_mask) {
      UNROLL for (int j = 0; j < kPanels; ++j) scales[j].zero = by_part([&](int q) {
        return to_floats(D::kCentre - 8 - (Ints(scales[j].scale.part[q]) >> 16 & w.zero_mask));
      });
    } else {
      UNROLL for (int j = 0; j < kPanels; ++j) scales[j].zero =
          by_part([&](int q) { return to_floats(D::kCentre - zero_points<4>(w, strip[j], g, q)); });
    }
  }
};

// Writes a panel's 4-bit codes as bytes, in the order of D's operands, with their zero points applied.
template <class D>
void widen_panel(const Weight& w, int panel, float* to) {
  const char* codes = w.codes.at(panel);
  for (int k = 0, g = 0, end = input_groups(w) * w.input_group; k < end; ++g) {
    Words raise[kParts];
    UNROLL for (int q = 0; q < kParts; ++q) raise[q] =
        Words(D::kCentre - zero_points<4>(w, panel, g, q)) * 0x01010101;
    for (int stop = (g + 1) * w.group < w.k ? (g + 1) * w.group : end; k < stop; k += D::kStep, codes += 64) {
      UNROLL for (int split = 0; split < D::kSplits; ++split, to += kLanes)
          store(to, by_part([&](int q) {
                  return Floats(D::operand(read<Words>(codes + q * sizeof(Words)), split) + raise[q]);
                }));
    }
  }
}

// For many rows it pays to widen a strip once. The integer sums are the same, and so the results are too.
template <class D>
void multiply_widened(const Product& p, PanelSet panels, Scratch& scratch) {
  using Kernel = IntegerKernel<typename D::Widened>;
  const Weight& w = p.weight;
  const int64_t panel_floats = 2 * w.codes.bytes / sizeof(float);
  float* widened = scratch.floats(kStripPanels * panel_floats);
  Product part = p;
  part.weight.codes = {reinterpret_cast<const char*>(widened), 2 * w.codes.bytes};
  each_strip<Kernel>(p.rows, panels, [&](PanelSet strip) {
    const int panel = strip.first, width = strip.count;
    for (int j = 0; j < width; ++j) widen_panel<D>(w, panel + j, widened + j * panel_floats);
    part.weight.scales.data = w.scales.at(panel);
    part.weight.n = w.n - panel * kLanes;
    part.bias = p.bias ? p.bias + panel * kLanes : nullptr;
    part.out = p.out + panel * kLanes;
    each_pass<Kernel>(p.rows, width, [&](auto tile, int row, int pass, int passes) {
      tile(part, row, 0, 1,
           prefetch_share(w.codes.at(panel + width), w.codes.bytes, w.codes.bytes, panel_floats / kLanes,
                          pass, passes));
    });
  });
}

template <class D>
int strip_panels(int rows) {
  if constexpr (IntegerKernel<D>::kWidens)
    if (rows > kFewRows) return strip_panels<typename D::Widened>(rows);
  return IntegerKernel<D>::Shapes::strip_panels(rows);
}

template <class D>
void multiply(const Product& p, PanelSet panels, const Tuning& tuning, Scratch& scratch) {
  if constexpr (IntegerKernel<D>::kWidens)
    if (p.rows > kFewRows) return multiply_widened<D>(p, panels, scratch);
  multiply_in_place<IntegerKernel<D>>(p, panels, tuning);
}

template <class D>
constexpr ProductKernels kKernels = {rounded_floats<D>, round_row<D>, strip_panels<D>, multiply<D>};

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
