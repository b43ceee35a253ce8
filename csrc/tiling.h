// Cuts a thread's share of a product into tiles that fit the registers.
//
// A strip is a few panels that are read together. If there are more rows than one tile holds, several passes
// go over each strip.
#pragma once

#include <array>

#include "matmul.h"

namespace atomlike {

constexpr int kStripPanels = kRuns;

// The end of part `index`, when `total` things are cut into `parts` that are as equal as can be.
inline int share_end(int total, int parts, int index) { return int64_t(total) * (index + 1) / parts; }

// What a tile prefetches as it goes: for each of its panels, `step` bytes further for each step of its own.
struct Prefetch {
  const char* next;
  int64_t panel_bytes, step;
  bool to_l1 = false;

  template <int kRows, int kPanels, int kLines>
  INLINE void fetch() {
    auto each_line = [&](auto f) INLINED {
      UNROLL for (int j = 0; j < kPanels; ++j) {
        UNROLL for (int line = 0; line < kLines; ++line) f(next + j * panel_bytes + line * 64);
      }
    };
    if (kRows <= kFewRows && to_l1)
      each_line([](const char* line) INLINED { __builtin_prefetch(line); });
    else
      each_line([](const char* line) INLINED { prefetch(line); });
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

  static Prefetch nothing(const void* cached) { return {static_cast<const char*>(cached), 0, 0}; }
};

// A tile that reads runs prefetches just ahead of itself in each.
inline Prefetch prefetch_ahead(const Panels& codes, PanelSet strip, int step_bytes, const Tuning& tuning) {
  if (!tuning.prefetch_bytes) return Prefetch::nothing(codes.at(strip.first));
  return {codes.at(strip.first) + tuning.prefetch_bytes / strip.count / 64 * 64, strip.spacing * codes.bytes,
          step_bytes, tuning.prefetch_to_l1};
}

// For a strip of neighbouring panels. Each pass over it prefetches its share of the next strip, which has
// `bytes` to fetch in each panel, and spreads that over its `steps` steps.
inline Prefetch prefetch_share(const char* next, int64_t panel_bytes, int64_t bytes, int steps, int pass,
                               int passes) {
  int share = ceil_div(bytes, passes);
  return {next + pass * share, panel_bytes, (share + steps - 1) / steps};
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

// Calls f(strip) for each strip of these panels.
template <class Kernel, class F>
INLINE void each_strip(int rows, PanelSet panels, F f) {
  int strips = (panels.count - 1) / Kernel::Shapes::strip_panels(rows) + 1;
  for (int strip = 0, done = 0; strip < strips; ++strip) {
    int end = share_end(panels.count, strips, strip);
    f(PanelSet{panels[done], end - done, panels.spacing});
    done = end;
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

// Multiplies panels as they stream from memory.
template <class Kernel>
void multiply_in_place(const Product& p, PanelSet panels, const Tuning& tuning) {
  const Panels& codes = p.weight.codes;
  each_strip<Kernel>(p.rows, panels, [&](PanelSet strip) {
    each_pass<Kernel>(p.rows, strip.count, [&](auto tile, int row, int pass, int passes) {
      tile(p, row, strip.first, strip.spacing,
           strip.spacing > 1 ? prefetch_ahead(codes, strip, Kernel::kStepBytes, tuning)
                             : prefetch_share(codes.at(strip[strip.count]), codes.bytes, codes.bytes,
                                              ceil_div(codes.bytes, Kernel::kStepBytes), pass, passes));
    });
  });
}

// The last panel of a matrix may be cut short. Few tiles have it, so this stays out of their code.
[[gnu::noinline]] inline void store_ragged(const Product& p, int first_row, int rows, PanelSet strip,
                                           const float* sums) {
  for (int row = first_row; row < first_row + rows; ++row) {
    for (int j = 0; j < strip.count; ++j, sums += kLanes) {
      const int column = strip[j] * kLanes, count = p.weight.n - column;
      store(p.out + row * p.out_stride + column,
            load(sums) + (p.bias ? load(p.bias + column, count) : splat(0)), count);
    }
  }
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
INLINE void store_tile(const Product& p, int row, PanelSet strip, const Vec (&sums)[kRows][kPanels]) {
  if ((strip[kPanels - 1] + 1) * kLanes <= p.weight.n) {
    const int64_t stride = p.out_stride;
    const float* bias = p.bias;
    float* out = p.out + row * stride;
    UNROLL for (int j = 0; j < kPanels; ++j) {
      Vec added = bias ? load(bias + strip[j] * kLanes) : splat(0);
      UNROLL for (int i = 0; i < kRows; ++i) store(out + i * stride + strip[j] * kLanes, sums[i][j] + added);
    }
    return;
  }
  float lanes[kRows][kPanels * kLanes];
  UNROLL for (int i = 0; i < kRows; ++i) UNROLL for (int j = 0; j < kPanels; ++j)
      store(lanes[i] + j * kLanes, sums[i][j]);
  store_ragged(p, row, kRows, strip, lanes[0]);
}

}  // namespace atomlike
