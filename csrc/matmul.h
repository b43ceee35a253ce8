// Matrix products over panels of 16 output features. Every output is summed over k in order, in a SIMD lane
// of its own, so one row and five hundred give the same bits.
#pragma once

#include "task.h"
#include "vec.h"

namespace atomlike {

constexpr int kTileRows = 6;

// A packed weight: [ceil(n / 16)][k][16]. atomlike/ops/weights.py describes the formats.
struct Weight {
  Weight(const Call& call, const std::string& name);
  Weight(const float* panels, int n, int k, int64_t panel_floats);

  Weight select(int index) const;
  int panels() const { return ceil_div(n, kLanes); }
  // Writes one row of the matrix to `out` as floats, times `scale`.
  void copy_row(int row, float scale, float* out) const;

  Type type = Type::kFloat32;
  const char* data = nullptr;
  const char* scales = nullptr;
  int n = 0, k = 0, group = 0, stacked = 1;
  int64_t panel_bytes = 0, panel_scale_bytes = 0;
};

// out = x weight^T + bias.
struct Product {
  const float* x;
  int64_t x_stride;
  int rows;
  Weight weight;
  const float* bias;
  float* out;
  int64_t out_stride;
};

// Computes a whole product on the calling thread, for float32 panels that are in cache already.
void multiply_cached(const Product& product);

// Products whose weights stream from memory, cut into tiles.
class Products {
 public:
  void clear() { blocks_.clear(); }
  void add(const Product& product);
  int prepare(int threads);
  void run(int tile, Scratch& scratch) const;

 private:
  struct Block {
    Product product;
    int first_tile, tiles;
  };
  std::vector<Block> blocks_;
};

}  // namespace atomlike
