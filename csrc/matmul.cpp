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
    blocks_.push_back({part, 0, part.weight.panels()});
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

// Runs pay only if one tile has the registers to read them all at once.
bool Products::reads_runs(const Block& block) const {
  return block.product.rows <= kFewRows && kernels_->strip_panels(block.product.rows) == kRuns;
}

int Products::prepare_multiplying(int threads) {
  if (blocks_.size() == 1 && reads_runs(blocks_[0])) {  // then each thread gets runs of its own
    const Block whole = blocks_[0];
    blocks_.clear();
    for (int thread = 0, first = 0; thread < threads; ++thread) {
      int end = share_end(whole.panels, threads, thread);
      if (end > first) blocks_.push_back({whole.product, first, end - first});
      first = end;
    }
  }
  int total = 0;
  for (Block& block : blocks_) {
    if (reads_runs(block)) {
      block.tiles = ceil_div(block.panels, kRuns);
    } else {
      const int strip = kernels_->strip_panels(block.product.rows);
      block.tiles = ceil_div(block.panels, kStripPanels / strip * strip);
      if (blocks_.size() == 1)
        block.tiles = std::min<int>(block.panels, ceil_div(block.tiles, threads) * threads);
    }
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
  const int index = tile - block.first_tile;
  PanelSet panels;
  if (reads_runs(block)) {
    panels = {block.first_panel + index, (block.panels - index - 1) / block.tiles + 1, block.tiles};
  } else {
    const int first = share_end(block.panels, block.tiles, index - 1);
    panels = {first, share_end(block.panels, block.tiles, index) - first};
  }
  kernels_->multiply(block.product, panels, *tuning_, scratch);
}

}  // namespace atomlike
