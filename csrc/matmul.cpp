#include "matmul.h"

#include <array>

namespace atomlike {
namespace {

// These sizes were chosen by timings on Zen 4 alone.
constexpr int kStripPanels = 4;        // a strip is panels that are read together, to hide memory latency
constexpr int kPrefetchBytes = 12288;  // how far a strip reads ahead, over all its panels
constexpr int kTallRows = kAccumulators >= 24 ? 8 : kTileRows;
constexpr int kBlockBytes = 384 * 1024;  // of x, which stays in L2 while the weights pass

// A format reads column k of a panel as 16 floats, and the scales of group g.
struct Unscaled {
  static constexpr bool kScaled = false;
  static Vec scales(const char*, int) { return splat(1); }
};
struct Scaled {
  static constexpr bool kScaled = true;
  static Vec scales(const char* panel, int g) {
    return load(reinterpret_cast<const float*>(panel) + g * kLanes);
  }
};
struct Float32 : Unscaled {
  static constexpr int kColumnBytes = 64;
  INLINE static Vec column(const char* panel, int64_t k) {
    return load(reinterpret_cast<const float*>(panel) + k * kLanes);
  }
};
struct BFloat16 : Unscaled {
  static constexpr int kColumnBytes = 32;
  INLINE static Vec column(const char* panel, int64_t k) {
    return widen_interleaved_bf16(reinterpret_cast<const uint16_t*>(panel) + k * kLanes);
  }
};
struct Float16 : Unscaled {
  static constexpr int kColumnBytes = 32;
  INLINE static Vec column(const char* panel, int64_t k) {
    return widen_fp16(reinterpret_cast<const uint16_t*>(panel) + k * kLanes);
  }
};
struct Int8 : Scaled {
  static constexpr int kColumnBytes = 16;
  INLINE static Vec column(const char* panel, int64_t k) {
    auto* values = reinterpret_cast<const int8_t*>(panel) + k * kLanes;
    return by_part([&](int p) { return to_floats(extend(values + p * kWidth)); });
  }
};
struct Float8 : Scaled {
  static constexpr int kColumnBytes = 16;
  INLINE static Vec column(const char* panel, int64_t k) {
    return widen_fp8(reinterpret_cast<const uint8_t*>(panel) + k * kLanes);
  }
};
struct MXFloat4 {
  static constexpr bool kScaled = true;
  static constexpr int kColumnBytes = 8;
  INLINE static Vec column(const char* panel, int64_t k) {
    auto* pairs = reinterpret_cast<const uint8_t*>(panel) + k / 2 * kLanes;
    return by_part(
        [&](int p) { return widen_small_float<2, 1>(extend(pairs + p * kWidth) >> int(k % 2 * 4) & 15); });
  }
  static Vec scales(const char* panel, int g) {
    auto* exponents = reinterpret_cast<const uint8_t*>(panel) + g * kLanes;
    return by_part([&](int p) { return Floats(extend(exponents + p * kWidth) << 23); });
  }
};

template <class F>
void with_format(Type type, F f) {
  switch (type) {
    case Type::kBFloat16:
      return f(BFloat16());
    case Type::kFloat16:
      return f(Float16());
    case Type::kInt8:
      return f(Int8());
    case Type::kFloat8:
      return f(Float8());
    case Type::kUInt8:
      return f(MXFloat4());
    default:
      return f(Float32());
  }
}

// Calls f(k, values) for each column of a panel.
template <class Format, class F>
void each_column(const Weight& weight, int panel, F f) {
  for (int first = 0, g = 0; first < weight.k; first += weight.group, ++g) {
    Vec scales = Format::scales(weight.scales + panel * weight.panel_scale_bytes, g);
    for (int k = first; k < std::min(weight.k, first + weight.group); ++k)
      f(k, Format::column(weight.data + panel * weight.panel_bytes, k) * scales);
  }
}

// What a tile prefetches: in each of its panels, from `offset` on, `step` bytes further for each column.
struct Prefetch {
  int64_t offset, step;
};

template <class Format, int kRows, int kPanels>
void multiply_tile(const Product& p, int row, int panel, Prefetch ahead) {
  // A tile with few rows is bound by memory, so it is unrolled to take a cache line at a time. Unrolling a
  // taller one would spill registers.
  constexpr bool kFewRows = kRows <= 4;
  constexpr int kUnroll = kFewRows ? std::clamp(64 / Format::kColumnBytes, 2, 4) : 1;
  const Weight& w = p.weight;
  const int64_t x_stride = p.x_stride, panel_bytes = w.panel_bytes;
  const float* x = p.x + row * x_stride;
  const char* data = w.data + panel * panel_bytes;
  const char* wanted = data + ahead.offset;
  Vec sums[kRows][kPanels] = {};
  for (int first = 0, g = 0; first < w.k; first += w.group, ++g) {
    Vec scales[kPanels];
    UNROLL for (int j = 0; j < kPanels; ++j) scales[j] =
        Format::scales(w.scales + (panel + j) * w.panel_scale_bytes, g);
    auto add_column = [&](int64_t k) INLINED {
      Vec weights[kPanels];
      UNROLL for (int j = 0; j < kPanels; ++j) {
        weights[j] = Format::column(data + j * panel_bytes, k);
        if constexpr (Format::kScaled) weights[j] = weights[j] * scales[j];
      }
      UNROLL for (int i = 0; i < kRows; ++i) {
        Vec input = splat(x[i * x_stride + k]);
        UNROLL for (int j = 0; j < kPanels; ++j) sums[i][j] = fma(input, weights[j], sums[i][j]);
      }
    };
    int64_t k = first, end = std::min(w.k, first + w.group);
    for (; k + kUnroll <= end; k += kUnroll, wanted += kUnroll * ahead.step) {
      if (kFewRows && wanted == data + panel_bytes) wanted += (kPanels - 1) * panel_bytes;  // the next strip
      UNROLL for (int j = 0; j < kPanels; ++j) prefetch(wanted + j * panel_bytes);
      UNROLL for (int u = 0; u < kUnroll; ++u) add_column(k + u);
    }
    for (; k < end; ++k) add_column(k);
  }
  UNROLL for (int j = 0; j < kPanels; ++j) {
    int column = (panel + j) * kLanes;
    Vec bias = p.bias ? load(p.bias + column, w.n - column) : splat(0);
    UNROLL for (int i = 0; i < kRows; ++i)
        store(p.out + (row + i) * p.out_stride + column, sums[i][j] + bias, w.n - column);
  }
}

constexpr int panels_that_fit(int rows) { return std::min(kStripPanels, kAccumulators / rows); }

// How many passes over each strip the rows need. A tile of kTallRows is narrower and a little slower than one
// of kTileRows, but for a decode batch the pass that it saves is worth more.
int passes_for(int rows) { return ceil_div(rows, rows <= 2 * kTallRows ? kTallRows : kTileRows); }
int strip_panels(int rows) { return panels_that_fit(ceil_div(rows, passes_for(rows))); }

// multiply_tile for every size that fits the registers, at (rows - 1) * kStripPanels + panels - 1.
template <class Format, size_t... kIndex>
constexpr auto tile_table(std::index_sequence<kIndex...>) {
  return std::array{&multiply_tile<Format, kIndex / kStripPanels + 1,
                                   std::min<int>(kIndex % kStripPanels + 1,
                                                 panels_that_fit(kIndex / kStripPanels + 1))>...};
}

// The end of part `index`, when `total` things are cut into `parts` that are as equal as can be.
int share_end(int total, int parts, int index) { return int64_t(total) * (index + 1) / parts; }

template <class Format>
void multiply_panels(const Product& p, int first, int end, bool streaming) {
  static constexpr auto kTiles = tile_table<Format>(std::make_index_sequence<kTallRows * kStripPanels>());
  int passes = passes_for(p.rows), strips = ceil_div(end - first, strip_panels(p.rows));
  for (int strip = 0, panel = first; strip < strips; ++strip) {
    int panels = first + share_end(end - first, strips, strip) - panel;
    for (int pass = 0, row = 0; pass < passes; ++pass) {
      int rows = share_end(p.rows, passes, pass) - row;
      // A single pass reads just ahead of itself. Several passes each fetch their share of the next strip.
      Prefetch ahead = {kPrefetchBytes / panels / 64 * 64, Format::kColumnBytes};
      if (passes > 1) {
        ahead.step = ceil_div(Format::kColumnBytes, passes);
        ahead.offset = panels * p.weight.panel_bytes + p.weight.panel_bytes * pass / passes;
      }
      kTiles[(rows - 1) * kStripPanels + panels - 1](p, row, panel, streaming ? ahead : Prefetch{0, 0});
      row += rows;
    }
    panel += panels;
  }
}

// For many rows it pays to decode a quantized strip once. The values, and so the sums, are the same.
template <class Format>
void multiply_decoded(Product p, int first, int end, Scratch& scratch) {
  int64_t panel_floats = int64_t(p.weight.k) * kLanes;
  float* decoded = scratch.floats((end - first) * panel_floats);
  for (int panel = first; panel < end; ++panel) {
    float* to = decoded + (panel - first) * panel_floats;
    each_column<Format>(p.weight, panel, [&](int k, Vec values) { store(to + k * kLanes, values); });
  }
  p.weight = Weight(decoded, std::min(p.weight.n, end * kLanes) - first * kLanes, p.weight.k, panel_floats);
  p.out += first * kLanes;
  if (p.bias) p.bias += first * kLanes;
  multiply_cached(p);
}

}  // namespace

Weight::Weight(const Call& call, const std::string& name) {
  if (!call.number(name + ".packed")) throw std::invalid_argument(name + " has not been packed for the CPU");
  View values = call.any(name + ".data"), scale = call.any(name + ".scale");
  type = values.type;
  data = static_cast<const char*>(values.data);
  scales = static_cast<const char*>(scale.data);
  n = call.number(name + ".n");
  k = call.number(name + ".k");
  group = scale ? call.number(name + ".group") : k;
  stacked = values.dims == 4 ? values.shape[0] : 1;
  with_format(type, [&](auto format) { panel_bytes = int64_t(k) * format.kColumnBytes; });
  panel_scale_bytes = ceil_div(k, group) * kLanes * (scale.type == Type::kUInt8 ? 1 : 4) * bool(scale);
}

Weight::Weight(const float* panels, int n, int k, int64_t panel_floats)
    : data(reinterpret_cast<const char*>(panels)), n(n), k(k), group(k), panel_bytes(panel_floats * 4) {}

Weight Weight::select(int index) const {
  Weight one = *this;
  one.data += index * panel_bytes * panels();
  one.scales += index * panel_scale_bytes * panels();
  return one;
}

void Weight::copy_row(int row, float scale, float* out) const {
  with_format(type, [&](auto format) {
    each_column<decltype(format)>(*this, row / kLanes, [&](int column, Vec values) {
      float lanes[kLanes];
      store(lanes, values);
      out[column] = lanes[row % kLanes] * scale;
    });
  });
}

void multiply_cached(const Product& product) {
  multiply_panels<Float32>(product, 0, product.weight.panels(), false);
}

void Products::add(const Product& product) {
  int most_rows = std::clamp<int>(kBlockBytes / (4 * product.weight.k), 64, 192);
  int blocks = ceil_div(product.rows, most_rows);
  for (int block = 0, row = 0; block < blocks; ++block) {
    Product part = product;
    part.rows = share_end(product.rows, blocks, block) - row;
    part.x += row * product.x_stride;
    part.out += row * product.out_stride;
    blocks_.push_back({part, 0, 0});
    row += part.rows;
  }
}

int Products::prepare(int threads) {
  int total = 0;
  for (Block& block : blocks_) {
    int panels = block.product.weight.panels(), strip = strip_panels(block.product.rows);
    block.tiles = ceil_div(panels, kStripPanels / strip * strip);
    if (blocks_.size() == 1) block.tiles = std::min<int>(panels, ceil_div(block.tiles, threads) * threads);
    block.first_tile = total;
    total += block.tiles;
  }
  return total;
}

void Products::run(int tile, Scratch& scratch) const {
  auto starts_later = [](int tile, const Block& block) { return tile < block.first_tile; };
  const Block& block = *--std::upper_bound(blocks_.begin(), blocks_.end(), tile, starts_later);
  const Product& p = block.product;
  int first = share_end(p.weight.panels(), block.tiles, tile - block.first_tile - 1);
  int end = share_end(p.weight.panels(), block.tiles, tile - block.first_tile);
  with_format(p.weight.type, [&](auto format) {
    using Format = decltype(format);
    if (Format::kScaled && p.rows > 3 * kTileRows) return multiply_decoded<Format>(p, first, end, scratch);
    multiply_panels<Format>(p, first, end, true);
  });
}

}  // namespace atomlike
