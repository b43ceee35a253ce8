// Cuts a thread's share of a product into tiles that fit the registers.
//
// A strip is a few panels that are read together, which hides the memory's latency. If there are more rows
// than one tile holds, several passes go over each strip.
#pragma once

#include <array>

#include "matmul.h"

namespace atomlike {

constexpr int kStripPanels = 4;
constexpr int kFewRows = 4;  // up to here, a product is bound by memory

// The end of part `index`, when `total` things are cut into `parts` that are as equal as can be.
inline int share_end(int total, int parts, int index) { return int64_t(total) * (index + 1) / parts; }

// What a tile prefetches as it goes: in each of its panels, `step` bytes further for each step of its own. At
// `turn` it goes on with the next strip.
struct Prefetch {
  const char *next, *turn;
  int64_t panel_bytes, step;

  template <int kPanels>
  INLINE void turn_if_due() {
    if (__builtin_expect(next < turn, 1)) return;
    next += (kPanels - 1) * panel_bytes;
    turn = never();
  }
  template <int kPanels, int kLines>
  INLINE void fetch() {
    UNROLL for (int j = 0; j < kPanels; ++j) UNROLL for (int line = 0; line < kLines; ++line)
        prefetch(next + j * panel_bytes + line * 64);
    next += step;
  }
  // The same for several steps at once, which takes fewer instructions if they are short.
  template <int kPanels>
  INLINE void fetch_steps(int steps) {
    const char* end = next + steps * step;
    for (const char* line = next + (-uintptr_t(next) & 63); line < end; line += 64)
      UNROLL for (int j = 0; j < kPanels; ++j) prefetch(line + j * panel_bytes);
    next = end;
  }

  static const char* never() { return reinterpret_cast<const char*>(UINTPTR_MAX); }
  static Prefetch nothing(const void* cached) { return {static_cast<const char*>(cached), never(), 0, 0}; }
};

// A tile of few rows reads just ahead of itself.
inline Prefetch prefetch_ahead(const Panels& codes, int panel, int panels, int step_bytes,
                               const Tuning& tuning) {
  if (!tuning.prefetch_bytes) return Prefetch::nothing(codes.at(panel));
  int64_t ahead = std::min<int64_t>(tuning.prefetch_bytes / panels, codes.bytes) / 64 * 64;
  return {codes.at(panel) + ahead, codes.at(panel + 1), codes.bytes, step_bytes};
}

// Otherwise the passes each fetch their share of `bytes` in each of the panels that come next, in `steps`
// steps.
inline Prefetch prefetch_share(const char* next, int64_t panel_bytes, int64_t bytes, int steps, int pass,
                               int passes) {
  int share = ceil_div(bytes, passes);
  return {next + pass * share, Prefetch::never(), panel_bytes, (share + steps - 1) / steps};
}

// The shapes of tiles that keep at most kSums Vecs. They have up to kUsualRows rows, or up to kTallRows for a
// decode batch. A taller tile is narrower and a little slower, but there the pass that it saves is worth
// more.
template <int kSums, int kUsualRows, int kTallRows>
struct TileShapes {
  static constexpr int kMostRows = kTallRows;
  static constexpr int panels_that_fit(int rows) { return std::min(kStripPanels, kSums / rows); }
  static int passes(int rows) {
    return rows <= 2 * kMostRows ? ceil_div(rows, kMostRows) : ceil_div(rows, kUsualRows);
  }
  static int strip_panels(int rows) { return panels_that_fit((rows - 1) / passes(rows) + 1); }
};

constexpr bool kManyRegisters = kAccumulators >= 24;
using FullShapes = TileShapes<kAccumulators, kTileRows, kManyRegisters ? 8 : kTileRows>;
using FewRowShapes = TileShapes<kManyRegisters ? 12 : 4, kFewRows, kFewRows>;

// Kernel::tile for every size that fits the registers, at (rows - 1) * kStripPanels + panels - 1.
template <class Kernel, size_t... kIndex>
constexpr auto tile_table(std::index_sequence<kIndex...>) {
  return std::array{
      &Kernel::template tile<kIndex / kStripPanels + 1,
                             std::min<int>(kIndex % kStripPanels + 1,
                                           Kernel::Shapes::panels_that_fit(kIndex / kStripPanels + 1))>...};
}

// Calls f(panel, panels) for each strip.
template <class Kernel, class F>
INLINE void each_strip(int rows, int first, int end, F f) {
  int strips = (end - first - 1) / Kernel::Shapes::strip_panels(rows) + 1;
  for (int strip = 0, panel = first; strip < strips; ++strip) {
    int panels = first + share_end(end - first, strips, strip) - panel;
    f(panel, panels);
    panel += panels;
  }
}

// Calls f(tile, row, pass, passes) for each pass over a strip, with the Kernel::tile of the right size.
template <class Kernel, class F>
INLINE void each_pass(int rows, int panels, F f) {
  using Shapes = typename Kernel::Shapes;
  static constexpr auto kTiles =
      tile_table<Kernel>(std::make_index_sequence<Shapes::kMostRows * kStripPanels>());
  for (int pass = 0, passes = Shapes::passes(rows), row = 0; pass < passes; ++pass) {
    int end = share_end(rows, passes, pass);
    f(kTiles[(end - row - 1) * kStripPanels + panels - 1], row, pass, passes);
    row = end;
  }
}

// Multiplies panels `first` to `end` as they stream from memory.
template <class Kernel>
void multiply_in_place(const Product& p, int first, int end, const Tuning& tuning) {
  const Panels& codes = p.weight.codes;
  each_strip<Kernel>(p.rows, first, end, [&](int panel, int panels) {
    each_pass<Kernel>(p.rows, panels, [&](auto tile, int row, int pass, int passes) {
      tile(p, row, panel,
           p.rows <= kFewRows ? prefetch_ahead(codes, panel, panels, Kernel::kStepBytes, tuning)
                              : prefetch_share(codes.at(panel + panels), codes.bytes, codes.bytes,
                                               ceil_div(codes.bytes, Kernel::kStepBytes), pass, passes));
    });
  });
}

// The last panel of a matrix may be cut short. Few tiles have it, so this stays out of their code.
[[gnu::noinline]] inline void store_ragged(const float* sums, int width, int rows, int count,
                                           const float* bias, float* out, int64_t stride) {
  for (int i = 0; i < rows; ++i)
    for (int j = 0; j < count; ++j) out[i * stride + j] = sums[i * width + j] + (bias ? bias[j] : 0);
}

// A store that misses the cache would hold up the next tile.
template <int kRows, int kPanels>
INLINE void prefetch_outputs(const Product& p, int row, int panel) {
  for (int i = 0; i < kRows; ++i)
    UNROLL for (int j = 0; j < kPanels; ++j)
        __builtin_prefetch(p.out + (row + i) * p.out_stride + (panel + j) * kLanes, 1);
}

template <int kRows, int kPanels>
INLINE void load_tile(const Product& p, int row, int panel, Vec (&sums)[kRows][kPanels]) {
  const int last_count = p.weight.n - (panel + kPanels - 1) * kLanes;
  const float* out = p.out + row * p.out_stride + panel * kLanes;
  if (last_count >= kLanes) {
    UNROLL for (int i = 0; i < kRows; ++i) UNROLL for (int j = 0; j < kPanels; ++j) sums[i][j] =
        load(out + i * p.out_stride + j * kLanes);
    return;
  }
  float lanes[kRows][kPanels * kLanes] = {};
  for (int i = 0; i < kRows; ++i)
    std::copy_n(out + i * p.out_stride, (kPanels - 1) * kLanes + last_count, lanes[i]);
  UNROLL for (int i = 0; i < kRows; ++i) UNROLL for (int j = 0; j < kPanels; ++j) sums[i][j] =
      load(lanes[i] + j * kLanes);
}

// Adds the bias to a tile's sums, and writes them.
template <int kRows, int kPanels>
INLINE void store_tile(const Product& p, int row, int panel, const Vec (&sums)[kRows][kPanels]) {
  const int64_t stride = p.out_stride;
  const int count = p.weight.n - panel * kLanes;
  const float* bias = p.bias ? p.bias + panel * kLanes : nullptr;
  float* out = p.out + row * stride + panel * kLanes;
  if (count >= kPanels * kLanes) {
    UNROLL for (int j = 0; j < kPanels; ++j) {
      Vec added = bias ? load(bias + j * kLanes) : splat(0);
      UNROLL for (int i = 0; i < kRows; ++i) store(out + i * stride + j * kLanes, sums[i][j] + added);
    }
    return;
  }
  float lanes[kRows][kPanels * kLanes];
  UNROLL for (int i = 0; i < kRows; ++i) UNROLL for (int j = 0; j < kPanels; ++j)
      store(lanes[i] + j * kLanes, sums[i][j]);
  store_ragged(lanes[0], kPanels * kLanes, kRows, count, bias, out, stride);
}

}  // namespace atomlike
