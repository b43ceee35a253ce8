// Products that decode the weights to floats, and sum in float32.
#include "decoders.h"
#include "tiling.h"

#if defined(__AVX2__) && !defined(__AVX512F__)
#include "four_rows_avx2.h"
#endif

namespace atomlike {
namespace {

constexpr int kDecodedFloats = 48 * 1024;  // of a strip, which stay in L2 while the rows pass

template <class D, class TileSizes>
struct FloatKernel {
  using Shapes = TileSizes;
  static constexpr int kStepBytes = D::kStepBytes;

  template <int kRows, int kPanels>
  static void tile(const Product& p, int row, int panel, int spacing, const Prefetch& wanted) {
    const PanelSet strip = {panel, kPanels, kRows <= kFewRows ? spacing : 1};
    Prefetch ahead = {wanted.next, wanted.panel_bytes, wanted.step, wanted.to_l1};
    if (kRows > kFewRows) prefetch_outputs<kRows, kPanels>(p, row, panel);
    const Weight& w = p.weight;
    const D decoder(w);
    const int64_t x_stride = p.x_stride, panel_bytes = strip.spacing * w.codes.bytes;
    const float* x = p.x + row * x_stride;
    const char* codes = w.codes.at(panel);
    Vec sums[kRows][kPanels] = {};
    if (D::kOnlyLoads && p.resumes) load_tile(p, row, panel, sums);
    decltype(D::scales(w, 0, 0)) scales[kPanels];
    // Adds `count` columns of a step, from column `first` on. A decoded step takes registers, so a tile with
    // few rows finishes one panel before it decodes the next.
    auto add_columns = [&](int first, auto count) INLINED {
      constexpr int kTogether = kRows <= 2 ? 1 : kPanels;
      UNROLL for (int j0 = 0; j0 < kPanels; j0 += kTogether) {
        decltype(decoder.step(codes)) steps[kTogether];
        UNROLL for (int j = 0; j < kTogether; ++j) steps[j] = decoder.step(codes + (j0 + j) * panel_bytes);
        UNROLL for (int u = 0; u < count.value; ++u) {
          Vec weights[kTogether];
          UNROLL for (int j = 0; j < kTogether; ++j) weights[j] =
              scales[j0 + j].apply(D::column(steps[j], first + u));
          UNROLL for (int i = 0; i < kRows; ++i) {
            Vec input = splat(x[i * x_stride + first + u]);
            UNROLL for (int j = 0; j < kTogether; ++j) sums[i][j0 + j] =
                D::multiply_add(input, weights[j], sums[i][j0 + j]);
          }
        }
      }
    };
    auto next_step = [&]() INLINED { codes += kStepBytes, x += D::kStep; };
    walk_columns<D::kStep>(
        0, w.k, w.group,
        [&](int g)
            INLINED { UNROLL for (int j = 0; j < kPanels; ++j) scales[j] = D::scales(w, strip[j], g); },
        [&]() INLINED {
          ahead.fetch<kRows, kPanels, kRows <= kFewRows || !D::kOnlyLoads ? ceil_div(kStepBytes, 64) : 1>();
          add_columns(0, std::integral_constant<int, D::kStep>());
          next_step();
        },
        [&](int k) INLINED {
          add_columns(k % D::kStep, std::integral_constant<int, 1>());
          if ((k + 1) % D::kStep == 0) next_step();
        });
    store_tile(p, row, strip, sums);
  }
};

// A decoder that only loads needs no registers of its own, so its tiles can be the largest.
template <class D>
using Full = FloatKernel<D, FullShapes>;

// With few rows, a tile decodes the weights as it goes. With more, it pays to decode them once.
template <class D>
struct InPlace : FloatKernel<D, std::conditional_t<D::kOnlyLoads, FullShapes, FewRowShapes>> {
  static constexpr int kRows = D::kOnlyLoads ? INT32_MAX : kFewRows;
};
#if defined(__AVX512F__)
// There are registers enough to decode the usual weights for a whole decode batch.
template <>
struct InPlace<Packed12> : FloatKernel<Packed12, TileShapes<18, 6, 8>> {
  static constexpr int kRows = 16;
};
#elif defined(__AVX2__)
template <>
struct InPlace<Packed12> : FloatKernel<Packed12, FewRowShapes> {
  static constexpr int kRows = kFewRows;

  template <int kRows, int kPanels>
  static void tile(const Product& p, int row, int panel, int spacing, const Prefetch& wanted) {
    if (kRows == 4 && p.weight.k % kBlockColumns == 0) return four_rows_tile(p, row, panel, wanted);
    FloatKernel::tile<kRows, kPanels>(p, row, panel, spacing, wanted);
  }
};
#endif

// Writes columns `first` to `end` of a panel for D::Decoded to read.
template <class D>
INLINE void decode(const D& decoder, const Weight& w, int panel, int first, int end, float* to) {
  if constexpr (std::is_same_v<typename D::Decoded, BFloat16>) {
    const char* codes = w.codes.at(panel) + first / D::kStep * D::kStepBytes;
    for (int k = first; k < end; k += D::kStep, codes += D::kStepBytes) {
      const auto step = decoder.step(codes);
      UNROLL for (int u = 0; u < D::kStep / 2; ++u, to += kLanes) store(to, D::pair(step, u));
    }
  } else {
    each_column(decoder, w, panel, first, end, [&](Vec values) INLINED { store(to, values), to += kLanes; });
  }
}

// Decodes a chunk of a strip at a time, and multiplies all rows by it while the next strip is prefetched. The
// values and their order are the same as in place, and so the sums are too.
template <class D>
void multiply_decoded(const Product& p, PanelSet panels, Scratch& scratch) {
  using Kernel = Full<typename D::Decoded>;
  constexpr int kColumnFloats = D::Decoded::kStepBytes / D::Decoded::kStep / sizeof(float);
  const Weight& w = p.weight;
  const D decoder(w);
  const int most_columns = kDecodedFloats / kColumnFloats / Kernel::Shapes::strip_panels(p.rows);
  const int chunk = ceil_div(ceil_div(w.k, ceil_div(w.k, most_columns)), 8) * 8;
  float* decoded = scratch.floats(kDecodedFloats);
  each_strip<Kernel>(p.rows, panels, [&](PanelSet strip) {
    const int panel = strip.first, width = strip.count;
    const int column = panel * kLanes, n = std::min(w.n - column, width * kLanes);
    for (int k = 0; k < w.k; k += chunk) {
      const int count = std::min(chunk, w.k - k);
      for (int j = 0; j < width; ++j)
        decode(decoder, w, panel + j, k, k + count, decoded + j * chunk * kColumnFloats);
      const float* bias = p.bias && k + count == w.k ? p.bias + column : nullptr;
      Product part = {p.x + k, p.x_stride,     p.rows,      Weight(decoded, n, count, chunk * kColumnFloats),
                      bias,    p.out + column, p.out_stride};
      part.resumes = k > 0;
      const char* next = w.codes.at(panel + width) + k / D::kStep * D::kStepBytes;
      each_pass<Kernel>(p.rows, width, [&](auto tile, int row, int pass, int passes) {
        tile(part, row, 0, 1,
             prefetch_share(next, w.codes.bytes, count * D::kStepBytes / D::kStep,
                            ceil_div(count, D::Decoded::kStep), pass, passes));
      });
    }
  });
}

template <class D>
int strip_panels(int rows) {
  if (rows <= InPlace<D>::kRows) return InPlace<D>::Shapes::strip_panels(rows);
  return Full<typename D::Decoded>::Shapes::strip_panels(rows);
}

template <class D>
void multiply(const Product& p, PanelSet panels, const Tuning& tuning, Scratch& scratch) {
  if constexpr (!D::kOnlyLoads)
    if (p.rows > InPlace<D>::kRows) return multiply_decoded<D>(p, panels, scratch);
  multiply_in_place<InPlace<D>>(p, panels, tuning);
}

template <class D>
constexpr ProductKernels kFloat32Inputs = {[](const Weight&) { return int64_t(0); }, nullptr, strip_panels<D>,
                                           multiply<D>};

#if defined(HAS_BF16_DOT)
// To the tiles, a pair of bfloat16 columns is one column, and a pair of activations is one float.
template <class D>
struct InPairs : D {
  using D::D;
  using Decoded = InPairs<BFloat16>;
  static constexpr int kStep = D::kStep / 2;
  static constexpr bool kOnlyLoads = kStep == 1;
  template <class Step>
  INLINE static Vec column(const Step& step, int u) {
    return D::pair(step, u);
  }
  INLINE static Vec multiply_add(Vec inputs, Vec weights, Vec sums) {
    return add_bf16_dots(sums, inputs, weights);
  }
};

// One spare cache line keeps rows of a power-of-two width out of the same cache set.
int64_t pairs_per_row(const Weight& weight) { return (ceil_div(weight.k, 2 * kLanes) + 1) * kLanes; }

void round_to_bf16(const Product& p, int row) {
  const float* x = p.x + row * p.x_stride;
  float* to = p.rounded + row * pairs_per_row(p.weight);
  each_vec(p.weight.k,
           [&](int at, int n) { store_bf16(reinterpret_cast<uint16_t*>(to) + at, load(x + at, n)); });
}

template <class D>
void multiply_pairs(const Product& product, PanelSet panels, const Tuning& tuning, Scratch& scratch) {
  Product p = product;
  p.x = p.rounded;
  p.x_stride = pairs_per_row(p.weight);
  p.weight.k = p.weight.group = ceil_div(p.weight.k, 2);
  multiply<InPairs<D>>(p, panels, tuning, scratch);
}

template <class D>
constexpr ProductKernels kBFloat16Inputs = {pairs_per_row, round_to_bf16, strip_panels<InPairs<D>>,
                                            multiply_pairs<D>};
#endif

}  // namespace

const ProductKernels& float_kernels(const Weight& weight) {
#if defined(HAS_BF16_DOT)
  if (weight.inputs == Inputs::kBFloat16)
    return weight.encoding == Encoding::kPacked12 ? kBFloat16Inputs<Packed12> : kBFloat16Inputs<BFloat16>;
#endif
  const ProductKernels* kernels = nullptr;
  with_decoder(weight, [&](auto decoder) { kernels = &kFloat32Inputs<decltype(decoder)>; });
  return *kernels;
}

void multiply_cached(const Product& p) {
  using Kernel = Full<Float32>;
  each_strip<Kernel>(p.rows, {0, p.weight.panels()}, [&](PanelSet strip) {
    each_pass<Kernel>(p.rows, strip.count, [&](auto tile, int row, int, int) {
      tile(p, row, strip.first, 1, Prefetch::nothing(p.x));
    });
  });
}

}  // namespace atomlike
