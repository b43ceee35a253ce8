#include "tiling.h"

namespace atomlike {

// A block of rows stays in L2 while the weights pass.
void Products::add(const Product& product) {
  constexpr int kBlockBytes = 384 * 1024;
  int row_bytes = product.weight.k * (product.weight.inputs == Inputs::kFloat32 ? 4 : 2);
  int blocks = ceil_div(product.rows, std::clamp(kBlockBytes / row_bytes, 64, 192));
  for (int block = 0, row = 0; block < blocks; ++block) {
    Product part = product;
    part.rows = share_end(product.rows, blocks, block) - row;
    part.x += row * product.x_stride;
    part.out += row * product.out_stride;
    blocks_.push_back({part, 0, 0, 0});
    row += part.rows;
  }
}

int Products::prepare(int phase, RunContext& context) {
  if (blocks_.empty()) return 0;
  return phase == kRound ? prepare_rounding(context) : prepare_multiplying(context.num_threads);
}

int Products::prepare_rounding(RunContext& context) {
  const Weight& weight = blocks_[0].product.weight;
  tuning_ = &context.tuning;
  kernels_ = weight.inputs == Inputs::kInt8 ? &integer_kernels(weight, *tuning_) : &float_kernels(weight);
  int64_t row_floats = kernels_->rounded_floats(weight);
  if (row_floats == 0) return 0;
  int rows = 0;
  for (Block& block : blocks_) rows = (block.first_row = rows) + block.product.rows;
  float* rounded = context.rounded.floats(rows * row_floats);
  for (Block& block : blocks_) block.product.rounded = rounded + block.first_row * row_floats;
  return row_tiles_.prepare(rows, weight.k / 2);
}

int Products::prepare_multiplying(int threads) {
  int total = 0;
  for (Block& block : blocks_) {
    const Product& p = block.product;
    int panels = p.weight.panels(), strip = kernels_->strip_panels(p.rows);
    block.tiles = ceil_div(panels, kStripPanels / strip * strip);
    if (blocks_.size() == 1) block.tiles = std::min<int>(panels, ceil_div(block.tiles, threads) * threads);
    block.first_tile = total;
    total += block.tiles;
  }
  return total;
}

void Products::run(int phase, int tile, Scratch& scratch) const {
  auto block_with = [&](int index, int Block::* first) -> const Block& {
    auto starts_later = [&](int index, const Block& block) { return index < block.*first; };
    return *--std::upper_bound(blocks_.begin(), blocks_.end(), index, starts_later);
  };
  if (phase == kRound)
    return row_tiles_.each(tile, [&](int row) {
      const Block& block = block_with(row, &Block::first_row);
      kernels_->round_row(block.product, row - block.first_row);
    });
  const Block& block = block_with(tile, &Block::first_tile);
  int panels = block.product.weight.panels(), index = tile - block.first_tile;
  kernels_->multiply(block.product, share_end(panels, block.tiles, index - 1),
                     share_end(panels, block.tiles, index), *tuning_, scratch);
}

}  // namespace atomlike
