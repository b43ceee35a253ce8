// Matrix products over panels of 16 output features. Every output is summed over k in order, in a SIMD lane
// of its own, so one row and five hundred give the same bits.
#pragma once

#include "weight.h"

namespace atomlike {

constexpr int kTileRows = 6;
constexpr int kFewRows = 4;  // up to here, a product is bound by memory

// Some panels of a weight. Only with few rows are they not neighbours: each is then from another run.
struct PanelSet {
  int first, count, spacing = 1;

  int operator[](int index) const { return first + index * spacing; }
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
  bool resumes = false;      // whether the sums go on from what is in `out`; only for decoded panels
  float* rounded = nullptr;  // x as `weight.inputs`, in the order that its kernel wants; `Products` sets this
};

// Computes a whole product on the calling thread, for float32 panels that are in cache already.
void multiply_cached(const Product& product);

// The kernels for one type of `Inputs`.
struct ProductKernels {
  // How many floats `Product::rounded` needs for each row, or 0 if the kernels read x itself.
  int64_t (*rounded_floats)(const Weight& weight);
  void (*round_row)(const Product& product, int row);
  // How many panels they read together, for a product of so many rows.
  int (*strip_panels)(int rows);
  void (*multiply)(const Product& product, PanelSet panels, const Tuning& tuning, Scratch& scratch);
};
const ProductKernels& float_kernels(const Weight& weight);
const ProductKernels& integer_kernels(const Weight& weight, const Tuning& tuning);

// Products whose weights have one format and stream from memory, cut into tiles. They take two phases.
class Products {
 public:
  enum Phase { kRound, kMultiply, kPhases };

  void clear() { blocks_.clear(); }
  void add(const Product& product);
  int prepare(int phase, RunContext& context);
  void run(int phase, int tile, Scratch& scratch) const;

 private:
  struct Block {
    Product product;
    int first_panel, panels;
    int first_row = 0, first_tile = 0, tiles = 0;
  };
  bool reads_runs(const Block& block) const;
  int prepare_rounding(RunContext& context);
  int prepare_multiplying(int threads);

  std::vector<Block> blocks_;
  const ProductKernels* kernels_ = nullptr;
  const Tuning* tuning_ = nullptr;
  RowTiles row_tiles_;
};

}  // namespace atomlike
