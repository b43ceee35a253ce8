// The indexer of sparse attention: it scores index keys, and selects the best.
//
// Each product of a query and a key is summed over the features in order, and a score over the heads in
// order, in a SIMD lane of its own. A score's bits therefore depend only on its query and its key.
#include <numeric>

#include "kv_span.h"
#include "matmul.h"
#include "rowmath.h"

namespace atomlike {
namespace {

constexpr int kBlockQueries = 192;            // queries that share one unpacking of the keys
constexpr int kMaxBlockRows = 32;             // bounds the scores that a thread holds
constexpr int kTileEntries = 8 * kSpanLen;    // what a thread scores at a time, if several share a row
constexpr int64_t kMaxSplitFloats = 8 << 20;  // beyond this, threads do not share a row

// The floats from -inf to +inf, in order, as `rank` rises. Past +inf come NaNs.
float float_at_rank(uint32_t rank) {
  if (rank < 0x007fffff) return -kInfinity;
  const uint32_t bits = rank >> 31 ? rank ^ 0x80000000 : ~rank;
  return read<float>(&bits);
}

// The `top_k` best scores are those above `threshold`, and `ties` of those that equal it.
struct Cutoff {
  float threshold;
  int ties;
};

// Finds the threshold one bit at a time. Each pass only counts, so it runs at the full SIMD width. No score
// may be NaN.
Cutoff find_cutoff(const float* scores, int count, int top_k) {
  if (count <= top_k) return {-kInfinity, count};
  uint32_t rank = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    const float candidate = float_at_rank(rank | bit);
    int reached = 0;
    for (int i = 0; i < count; ++i) reached += scores[i] >= candidate;
    if (reached == top_k) return {candidate, top_k};
    if (reached > top_k) rank |= bit;
  }
  const float threshold = float_at_rank(rank);
  int above = 0;
  for (int i = 0; i < count; ++i) above += scores[i] > threshold;
  return {threshold, top_k - above};
}

// Adjacent rows of one sequence. Their scores are [rows, lists, runs].
struct RowBlock {
  int first_row, rows;
  int runs;  // that its last row can see; 0 if the rows need no scores, because they keep all that they see
  int64_t first_score = 0;
};

class SelectEntries : public Task {
 public:
  explicit SelectEntries(const Call& call)
      : q_(call.floats("q")),
        head_weights_(call.floats("head_weights")),
        keys_(call.any("k_cache")),
        block_table_(call.ints("metadata.block_table")),
        req_pool_indices_(call.ints("metadata.req_pool_indices")),
        seq_lens_(call.ints("metadata.seq_lens")),
        indices_(call.ints("indices")),
        scores_(call.floats("scores")),
        scale_(call.number("scale")),
        run_len_(call.number("span")),
        num_local_(call.number("num_local")),
        heads_(q_.heads()),
        lists_(indices_.heads()),
        top_k_(indices_.width()),
        key_floats_(round_up_to_lanes(keys_.width())) {}

  int phases() const override { return 2; }

  // If there are enough row blocks to keep all threads busy, phase 1 does everything. Otherwise the threads
  // share the scoring of each block in phase 0, and phase 1 only selects.
  int prepare(int phase, RunContext& context) override {
    if (phase == 1) return blocks_.size();
    make_row_blocks(context.num_tokens);
    int64_t floats = 0;
    int scored = 0;
    for (RowBlock& block : blocks_) {
      block.first_score = floats;
      floats += score_floats(block);
      scored += block.runs > 0;
    }
    const bool split = scored && scored < 4 * context.num_threads && floats <= kMaxSplitFloats;
    split_scores_ = split ? context.shared.floats(floats) : nullptr;
    split_tiles_.clear();
    const int step = ceil_div(kTileEntries, run_len_);
    for (const RowBlock& block : blocks_)
      for (int run = 0; split && run < block.runs; run += step)
        split_tiles_.push_back({&block, run, std::min(block.runs, run + step)});
    return split_tiles_.size();
  }

  void run(int phase, int tile, Scratch& scratch) override {
    const RowBlock& block = phase ? blocks_[tile] : *split_tiles_[tile].block;
    const Workspace work = make_workspace(block, scratch);
    if (phase == 0) return score(split_tiles_[tile], work);
    if (block.runs && !split_scores_) score({&block, 0, block.runs}, work);
    for (int i = 0; i < block.rows; ++i)
      for (int list = 0; list < lists_; ++list)
        select(block.first_row + i, list, block.runs ? scores_of(block, work, i, list) : nullptr);
  }

 private:
  struct Tile {
    const RowBlock* block;
    int first_run, end_run;
  };
  struct Workspace {
    float *queries, *keys, *products, *scores;
  };

  int runs_of(int row) const { return ceil_div(seq_lens_.integer(row), run_len_); }
  bool needs_scores(int row) const { return scores_ || runs_of(row) > top_k_; }
  int64_t score_floats(const RowBlock& block) const { return int64_t(block.rows) * lists_ * block.runs; }
  float* scores_of(const RowBlock& block, const Workspace& work, int64_t i, int list) const {
    return work.scores + (i * lists_ + list) * block.runs;
  }

  void make_row_blocks(int rows) {
    blocks_.clear();
    const int max_rows = std::clamp(kBlockQueries / heads_, 1, kMaxBlockRows);
    for (int row = 0, end; row < rows; row = end) {
      for (end = row + 1; end < std::min(rows, row + max_rows); ++end)
        if (req_pool_indices_.integer(end) != req_pool_indices_.integer(row) ||
            needs_scores(end) != needs_scores(row))
          break;
      int runs = 0;
      for (int each = row; needs_scores(row) && each < end; ++each) runs = std::max(runs, runs_of(each));
      blocks_.push_back({row, end - row, runs});
    }
  }

  Workspace make_workspace(const RowBlock& block, Scratch& scratch) const {
    const int queries = block.rows * heads_;
    Workspace work;
    work.queries = scratch.floats((queries + kSpanLen) * key_floats_ + queries * kSpanLen +
                                  (split_scores_ ? 0 : score_floats(block)));
    work.keys = work.queries + queries * key_floats_;
    work.products = work.keys + kSpanLen * key_floats_;
    work.scores = split_scores_ ? split_scores_ + block.first_score : work.products + queries * kSpanLen;
    return work;
  }

  void score(const Tile& tile, const Workspace& work) const {
    const RowBlock& block = *tile.block;
    const int queries = block.rows * heads_;
    int seq_len = 0;
    for (int i = 0; i < block.rows; ++i) seq_len = std::max(seq_len, seq_lens_.integer(block.first_row + i));
    for (int i = 0; i < queries; ++i)
      scale_row(q_.at(block.first_row + i / heads_, i % heads_), scale_, work.queries + i * key_floats_,
                q_.width());
    const int end = std::min(seq_len, tile.end_run * run_len_);
    for (int first = tile.first_run * run_len_; first < end; first += kSpanLen) {
      const int count = std::min(kSpanLen, end - first);
      with_kv_type(keys_.type, [&](auto kv) { unpack<decltype(kv)>(block, first, count, seq_len, work); });
      const Weight keys(work.keys, round_up_to_lanes(count), keys_.width(), key_floats_ * kLanes);
      multiply_cached({work.queries, key_floats_, queries, keys, nullptr, work.products, kSpanLen});
      for (int i = 0; i < block.rows; ++i) {
        const int row = block.first_row + i, seen = std::min(count, seq_lens_.integer(row) - first);
        const float* products = work.products + i * heads_ * kSpanLen;
        if (head_weights_)
          weigh_heads(products, head_weights_.at(row), seen, scores_of(block, work, i, 0) + first);
        for (int head = 0; !head_weights_ && head < heads_; ++head)
          pool_runs(products + head * kSpanLen, first, first + seen, scores_of(block, work, i, head));
      }
    }
  }

  // Unpacks `count` keys from entry `first` on, and prefetches those after them.
  template <class Kv>
  void unpack(const RowBlock& block, int first, int count, int seq_len, const Workspace& work) const {
    const PagedHead paged = {keys_, block_table_.at<int32_t>(req_pool_indices_.integer(block.first_row)), 0};
    auto located = [&](int from, int end) {
      Entries<typename Kv::Item> entries;
      paged.locate(from, end, entries.at);
      entries.pad(0, end - from);
      return entries;
    };
    const int next = std::min(first + count, seq_len - 1);
    unpack_keys<Kv>(located(first, first + count), located(next, std::min(seq_len, next + kSpanLen)), count,
                    keys_.width(), work.keys);
  }

  // `products` is [heads, kSpanLen]. A score that is NaN becomes -inf.
  void weigh_heads(const float* products, const float* weights, int count, float* scores) const {
    constexpr int kTogether = 4;  // sums that do not wait for each other
    for (int first = 0; first < count; first += kTogether * kLanes) {
      Vec sums[kTogether] = {};
      for (int head = 0; head < heads_; ++head) UNROLL for (int j = 0; j < kTogether; ++j) {
          const Vec product = load(products + head * kSpanLen + first + j * kLanes);
          sums[j] = fma(splat(weights[head]), max(product, splat(0)), sums[j]);
        }
      for (int j = 0, at = first; j < kTogether && at < count; ++j, at += kLanes)
        store(scores + at, max(splat(-kInfinity), sums[j]), count - at);
    }
  }

  // `products` has the entries in [first, end). A run may have begun among earlier entries.
  void pool_runs(const float* products, int first, int end, float* scores) const {
    for (int at = first, run = first / run_len_; at < end; at = ++run * run_len_) {
      const float best = row_max(products + (at - first), std::min(end, (run + 1) * run_len_) - at);
      scores[run] = at == run * run_len_ ? best : std::max(scores[run], best);
    }
  }

  // Without `scores`, the list gets all the row's runs.
  void select(int row, int list, float* scores) const {
    int32_t* indices = indices_.at<int32_t>(row, list);
    const int runs = runs_of(row), count = std::min(runs, top_k_);
    std::fill(indices + count, indices + top_k_, -1);
    if (scores_) std::fill_n(scores_.at(row, list), top_k_, -kInfinity);
    if (!scores) return std::iota(indices, indices + count, 0);
    std::fill(scores + std::max(0, runs - num_local_), scores + runs, kInfinity);
    auto [threshold, ties] = find_cutoff(scores, runs, top_k_);
    for (int run = 0, kept = 0; kept < count; ++run) {  // No branch depends on a score.
      const bool is_tied = scores[run] == threshold;
      indices[kept] = run;
      kept += (scores[run] > threshold) | (is_tied & (ties > 0));
      ties -= is_tied;
    }
    for (int i = 0; scores_ && i < count; ++i) scores_.at(row, list)[i] = scores[indices[i]];
  }

  View q_, head_weights_, keys_, block_table_, req_pool_indices_, seq_lens_, indices_, scores_;
  float scale_;
  int run_len_, num_local_, heads_, lists_, top_k_, key_floats_;
  std::vector<RowBlock> blocks_;
  std::vector<Tile> split_tiles_;
  float* split_scores_ = nullptr;
};
REGISTER_OP(select_entries, SelectEntries);

class JoinSelections : public RowTask {
 public:
  explicit JoinSelections(const Call& call)
      : indices_(call.ints("indices")),
        scores_(call.floats("scores")),
        out_(call.ints("out")),
        rank_(call.number("rank")),
        block_size_(call.number("block_size")),
        ranks_(indices_.heads()),
        top_k_(indices_.width()) {}

 private:
  int64_t work_per_row() const override { return ranks_ * top_k_; }

  void run_row(int row, Scratch& scratch) override {
    float* candidates = scratch.floats(2 * ranks_ * top_k_);
    int count = 0;
    for (int rank = 0; rank < ranks_; ++rank)
      each_candidate(row, rank, [&](int, float score) { candidates[count++] = score; });
    const Cutoff cutoff = find_cutoff(candidates, count, top_k_);
    const int last_tied = last_tied_position(row, cutoff, reinterpret_cast<int32_t*>(candidates + count));
    int32_t *out = out_.at<int32_t>(row), *end = out + top_k_;
    each_candidate(row, rank_, [&](int entry, float score) {
      if (score > cutoff.threshold || (score == cutoff.threshold && position(rank_, entry) <= last_tied))
        *out++ = entry;
    });
    std::fill(out, end, -1);
  }

  // The highest position at which a score that equals the threshold is kept. `tied` is scratch memory.
  int last_tied_position(int row, const Cutoff& cutoff, int32_t* tied) const {
    int count = 0;
    for (int rank = 0; rank < ranks_; ++rank)
      each_candidate(row, rank, [&](int entry, float score) {
        if (score == cutoff.threshold) tied[count++] = position(rank, entry);
      });
    if (count <= cutoff.ties) return INT32_MAX;
    std::nth_element(tied, tied + cutoff.ties - 1, tied + count);
    return tied[cutoff.ties - 1];
  }

  // Calls f(entry, score) for one rank's list. A score that is NaN counts as -inf.
  template <class F>
  void each_candidate(int row, int rank, F f) const {
    const int32_t* entries = indices_.at<int32_t>(row, rank);
    const float* scores = scores_.at(row, rank);
    for (int i = 0, count = list_length(entries, top_k_); i < count; ++i)
      f(entries[i], std::max(-kInfinity, scores[i]));
  }

  int position(int rank, int entry) const {
    return (entry / block_size_ * ranks_ + rank) * block_size_ + entry % block_size_;
  }

  View indices_, scores_, out_;
  int rank_, block_size_, ranks_, top_k_;
};
REGISTER_OP(join_selections, JoinSelections);

class LayerNorm : public RowTask {
 public:
  explicit LayerNorm(const Call& call)
      : x_(call.floats("x")),
        weight_(call.floats("weight")),
        bias_(call.floats("bias")),
        out_(call.floats("out")),
        eps_(call.number("eps")) {}

 private:
  int64_t work_per_row() const override { return out_.width(); }

  void run_row(int row, Scratch&) override {
    const int width = out_.width();
    const float* x = x_.at(row);
    float* out = out_.at(row);
    Vec total = splat(0);
    each_vec(width, [&](int at, int n) INLINED { total = total + load(x + at, n); });
    const float mean = sum(total) / width;
    each_vec(width, [&](int at, int n) INLINED { store(out + at, load(x + at, n) - mean, n); });
    rms_norm(out, weight_.at(), eps_, out, width);
    add_scaled(bias_.at(), 1, out, out, width);
  }

  View x_, weight_, bias_, out_;
  float eps_;
};
REGISTER_OP(layer_norm, LayerNorm);

}  // namespace
}  // namespace atomlike
