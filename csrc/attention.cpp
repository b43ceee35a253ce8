// Paged attention, for prefill and decode alike.
//
// A sequence's KV is cut into spans of kSpanLen positions, which begin at multiples of kSpanLen. Each span
// gets a softmax of its own, and the spans are merged into the result in order, as in FlashAttention. A
// query's bits therefore depend neither on the other rows in the batch, nor on the block size, nor on whether
// several threads share its spans.
//
// Attention over a selection is the same computation, with the selected entries in place of the sequence's.
// A row that has selected all its entries therefore gets the bits of dense attention, and is run as such.
#include "in_place_attention.h"
#include "kv_span.h"
#include "matmul.h"
#include "rowmath.h"

namespace atomlike {
namespace {

constexpr int kBlockQueries = 192;            // queries that share one unpacking of a span
constexpr int64_t kMaxSplitFloats = 8 << 20;  // the partial results that a round of split-KV may store

// A partial softmax is stored as the unnormalized weighted sum of values, followed by these two floats.
enum { kMaxScore, kSumExp };

// Adjacent rows of one sequence, with the query heads that share one KV head. Query i of the block is row
// i / gqa_ratio, and head i % gqa_ratio among those heads.
struct QueryBlock {
  int first_row, rows, kv_head;
  int oldest, end;                // the range of positions that any of the rows can see
  SelectedEntries selected = {};  // if it has `runs`, the block is one row, and positions count these entries
  float *totals = nullptr, *results = nullptr;  // in split-KV: the spans merged so far, and this round's

  int first_span() const { return oldest / kSpanLen; }
  int spans() const { return end > oldest ? ceil_div(end, kSpanLen) - first_span() : 0; }
};

// One of the spans that a query block attends to, counted from its first.
struct Span {
  const QueryBlock* qblock;
  int index;

  int base() const { return (qblock->first_span() + index) * kSpanLen; }
};

class Attend : public Task {
 public:
  explicit Attend(const Call& call, bool is_sparse = false)
      : q_(call.floats("q")),
        keys_(call.any("k_cache")),
        values_(call.any("v_cache")),
        block_table_(call.ints("metadata.block_table")),
        req_pool_indices_(call.ints("metadata.req_pool_indices")),
        seq_lens_(call.ints("metadata.seq_lens")),
        sinks_(is_sparse ? View() : call.floats("sinks")),
        indices_(is_sparse ? call.ints("indices") : View()),
        out_(call.floats("out")),
        lse_(call.floats("lse")),
        scale_(call.number("scale")),
        window_(is_sparse ? 0 : call.number("window")),
        chunked_(is_sparse ? 0 : call.number("chunked")),
        run_len_(is_sparse ? call.number("span") : 1),
        gqa_ratio_(q_.heads() / keys_.shape[2]),
        key_floats_(round_up_to_lanes(keys_.width())),
        value_floats_(round_up_to_lanes(values_.width())),
        result_floats_(value_floats_ + kLanes),
        can_read_in_place_(keys_.type == Type::kBFloat16 && keys_.width() % kPairedFeatures == 0 &&
                           values_.width() % kPairedFeatures == 0) {}

  int phases() const override { return 2 * std::max<int>(1, round_ends_.size()); }

  // If there are enough query blocks to keep all threads busy, phase 1 does everything. Otherwise the work is
  // split-KV, in rounds of two phases. The first computes each span as a tile of its own, and the second
  // merges the results. There is more than one round only if the results would not fit in kMaxSplitFloats.
  int prepare(int phase, RunContext& context) override {
    if (phase % 2) return query_blocks_.size();
    if (phase == 0) {
      make_query_blocks(context.num_tokens);
      round_ends_.clear();
      if (should_split(context.num_threads)) plan_rounds(context.shared);
    }
    return round_ends_.empty() ? 0 : begin_round(phase / 2);
  }

  void run(int phase, int tile, Scratch& scratch) override {
    if (round_ends_.empty()) return attend_block(query_blocks_[tile], scratch);
    if (phase % 2) return merge_round(query_blocks_[tile]);
    Span span = split_tiles_[tile], next = split_tiles_[std::min<int>(tile + 1, split_tiles_.size() - 1)];
    attend_span(span, next, make_workspace(*span.qblock, scratch), stored(span));
  }

 private:
  struct Workspace {
    float *queries, *keys, *values, *scores, *results, *totals;
  };

  void attend_block(const QueryBlock& qblock, Scratch& scratch) const {
    const Workspace work = make_workspace(qblock, scratch);
    start(qblock, work.totals);
    for (int span = 0; span < qblock.spans(); ++span) {
      attend_span({&qblock, span}, after({&qblock, span}), work, work.results);
      merge(qblock, work.results, work.totals);
    }
    finish(qblock, work.totals);
  }

  // The size of the partial results of one of the block's spans.
  int64_t span_floats(const QueryBlock& qblock) const {
    return int64_t(qblock.rows) * gqa_ratio_ * result_floats_;
  }

  // Several rounds pay only if one block is well over a thread's share of the work.
  bool should_split(int threads) const {
    int64_t count = query_blocks_.size(), spans = 0, floats = 0, largest = 0;
    for (const QueryBlock& qblock : query_blocks_) {
      spans += qblock.spans();
      floats += qblock.spans() * span_floats(qblock);
      largest = std::max(largest, qblock.spans() * span_floats(qblock));
    }
    const bool is_uneven = 2 * largest * threads > 3 * floats;
    return count < 4 * threads && spans > count && (floats <= kMaxSplitFloats || is_uneven);
  }

  // A round takes the same range of spans from every query block that has them.
  void plan_rounds(Scratch& shared) {
    int64_t in_round = 0, largest_round = 0, totals = 0;
    for (int span = 0;; ++span) {
      int64_t floats = 0;
      for (const QueryBlock& qblock : query_blocks_)
        floats += span < qblock.spans() ? span_floats(qblock) : 0;
      if (in_round && (!floats || in_round + floats > kMaxSplitFloats)) {
        round_ends_.push_back(span);
        in_round = 0;
      }
      if (!floats) break;
      largest_round = std::max(largest_round, in_round += floats);
    }
    for (const QueryBlock& qblock : query_blocks_) totals += span_floats(qblock);
    round_results_ = shared.floats(totals + largest_round);
    for (QueryBlock& qblock : query_blocks_) {
      qblock.totals = round_results_;
      round_results_ += span_floats(qblock);
    }
  }

  int begin_round(int round) {
    round_first_ = round ? round_ends_[round - 1] : 0;
    round_end_ = round_ends_[round];
    float* results = round_results_;
    for (QueryBlock& qblock : query_blocks_) {
      qblock.results = results;
      results += (std::clamp(qblock.spans(), round_first_, round_end_) - round_first_) * span_floats(qblock);
    }
    split_tiles_.clear();
    for (size_t first = 0; first < query_blocks_.size(); first += keys_.shape[2])
      add_split_tiles(&query_blocks_[first]);
    return split_tiles_.size();
  }

  float* stored(Span span) const {
    return span.qblock->results + (span.index - round_first_) * span_floats(*span.qblock);
  }

  void merge_round(const QueryBlock& qblock) const {
    if (round_first_ == 0) start(qblock, qblock.totals);
    for (int span = round_first_; span < std::min(round_end_, qblock.spans()); ++span)
      merge(qblock, stored({&qblock, span}), qblock.totals);
    if (round_end_ == round_ends_.back()) finish(qblock, qblock.totals);
  }

  int oldest(int row) const {
    int length = seq_lens_.integer(row);
    if (chunked_) return std::max(0, length - 1) / window_ * window_;
    return window_ ? std::max(0, length - window_) : 0;
  }
  int head(const QueryBlock& qblock, int query) const {
    return qblock.kv_head * gqa_ratio_ + query % gqa_ratio_;
  }
  int row(const QueryBlock& qblock, int query) const { return qblock.first_row + query / gqa_ratio_; }

  // The span that this thread is likely to take next, and so should prefetch, when there is no split.
  Span after(Span span) const {
    if (span.index + 1 < span.qblock->spans()) return {span.qblock, span.index + 1};
    bool more = span.qblock != &query_blocks_.back() && span.qblock[1].spans();
    return more ? Span{span.qblock + 1, 0} : span;
  }

  SelectedEntries selected(int row, int kv_head) const {
    return {indices_.at<int32_t>(row, kv_head), run_len_};
  }
  int count_selected(int row, int kv_head) const {
    return selected(row, kv_head).count(indices_.width(), seq_lens_.integer(row));
  }
  bool is_dense(int row) const {
    for (int kv_head = 0; indices_ && kv_head < keys_.shape[2]; ++kv_head)
      if (count_selected(row, kv_head) < seq_lens_.integer(row)) return false;
    return true;
  }
  // The end of the positions that one query of the block can see.
  int end_of(const QueryBlock& qblock, int query) const {
    return qblock.selected.runs ? qblock.end : seq_lens_.integer(row(qblock, query));
  }

  void make_query_blocks(int rows) {
    query_blocks_.clear();
    const int max_rows = std::max(1, kBlockQueries / gqa_ratio_);
    for (int row = 0, end; row < rows; row = end) {
      const bool dense = is_dense(row);
      for (end = row + 1; dense && end < std::min(rows, row + max_rows); ++end)
        if (req_pool_indices_.integer(end) != req_pool_indices_.integer(row) || !is_dense(end)) break;
      for (int kv_head = 0; kv_head < keys_.shape[2]; ++kv_head)
        query_blocks_.push_back(
            dense ? QueryBlock{row, end - row, kv_head, oldest(row), seq_lens_.integer(end - 1)}
                  : QueryBlock{row, 1, kv_head, 0, count_selected(row, kv_head), selected(row, kv_head)});
    }
  }

  // Adds this round's spans of the same rows' query blocks, one for each KV head, in the order of the cache's
  // memory.
  void add_split_tiles(const QueryBlock* by_head) {
    const int kv_heads = keys_.shape[2];
    int spans = 0;
    for (int head = 0; head < kv_heads; ++head) spans = std::max(spans, by_head[head].spans());
    for (int span = round_first_; span < std::min(round_end_, spans); ++span)
      for (int head = 0; head < kv_heads; ++head)
        if (span < by_head[head].spans()) split_tiles_.push_back({by_head + head, span});
  }

  Workspace make_workspace(const QueryBlock& qblock, Scratch& scratch) const {
    int queries = qblock.rows * gqa_ratio_;
    Workspace work;
    work.queries = scratch.floats(queries * (key_floats_ + 2 * result_floats_) +
                                  kSpanLen * (key_floats_ + value_floats_ + kTileRows));
    work.keys = work.queries + queries * key_floats_;
    work.values = work.keys + kSpanLen * key_floats_;
    work.scores = work.values + kSpanLen * value_floats_;
    work.results = work.scores + kSpanLen * kTileRows;
    work.totals = work.results + queries * result_floats_;
    for (int i = 0; i < queries; ++i)
      scale_row(q_.at(row(qblock, i), head(qblock, i)), scale_, work.queries + i * key_floats_, q_.width());
    return work;
  }

  template <class Item>
  Entries<Item> locate(Span span, const View& cache) const {
    Entries<Item> entries;
    const QueryBlock& qblock = *span.qblock;
    const int base = span.base();
    const PagedHead paged = {cache, block_table_.at<int32_t>(req_pool_indices_.integer(qblock.first_row)),
                             qblock.kv_head};
    const int first = std::max(qblock.oldest, base), end = std::min(qblock.end, base + kSpanLen);
    if (qblock.selected.runs)
      qblock.selected.locate(paged, first, end, entries.at + (first - base));
    else
      paged.locate(first, end, entries.at + (first - base));
    entries.pad(first - base, end - base);
    return entries;
  }

  // Copies a span into two packed float32 matrices, and prefetches the span `next`.
  template <class Kv>
  void unpack(Span span, Span next, Workspace work) const {
    using Item = typename Kv::Item;
    const int count = std::min(kSpanLen, span.qblock->end - span.base());
    unpack_keys<Kv>(locate<Item>(span, keys_), locate<Item>(next, keys_), count, keys_.width(), work.keys);
    unpack_values<Kv>(locate<Item>(span, values_), locate<Item>(next, values_), count, values_.width(),
                      work.values);
  }

  void attend_span(Span span, Span next, const Workspace& work, float* results) const {
    if (can_read_in_place_ && span.qblock->rows * gqa_ratio_ <= 2 * kInPlaceQueries)
      return attend_in_place(span, next, work, results);
    with_kv_type(keys_.type, [&](auto kv) { unpack<decltype(kv)>(span, next, work); });
    each_query_tile(
        span, kTileRows, work, results,
        [&](const float* queries, int count, int seen) {
          Weight keys(work.keys, round_up_to_lanes(seen), keys_.width(), key_floats_ * kLanes);
          multiply_cached({queries, key_floats_, count, keys, nullptr, work.scores, kSpanLen});
        },
        [&](float* result, int count, int seen) {
          Weight values(work.values, value_floats_, seen, kSpanLen * kLanes);
          multiply_cached({work.scores, kSpanLen, count, values, nullptr, result, result_floats_});
        });
  }

  void attend_in_place(Span span, Span next, const Workspace& work, float* results) const {
    const auto keys = locate<uint16_t>(span, keys_), values = locate<uint16_t>(span, values_);
    const auto next_keys = locate<uint16_t>(next, keys_);
    each_query_tile(
        span, kInPlaceQueries, work, results,
        [&](const float* queries, int count, int seen) {
          score_in_place(count, {keys.at, values.at, seen, keys_.width()}, queries, work.scores, kSpanLen);
        },
        [&](float* result, int count, int seen) {
          sum_values_in_place(count, {values.at, next_keys.at, seen, values_.width()}, work.scores, kSpanLen,
                              result, result_floats_);
        });
  }

  // For each tile of queries, `score` fills work.scores and `sum_values` takes the weighted sum of the
  // values.
  template <class Score, class SumValues>
  void each_query_tile(Span span, int tile_size, const Workspace& work, float* results, Score score,
                       SumValues sum_values) const {
    const QueryBlock& qblock = *span.qblock;
    const int base = span.base(), queries = qblock.rows * gqa_ratio_;
    auto in_span = [&](int entry) { return std::clamp(entry - base, 0, kSpanLen); };
    for (int first = 0; first < queries; first += tile_size) {
      // Entries past the tile's last row would weigh exactly 0, so leaving them out changes no bits.
      int count = std::min(tile_size, queries - first);
      int seen = in_span(end_of(qblock, first + count - 1));
      float* result = results + first * result_floats_;
      if (seen) score(work.queries + first * key_floats_, count, seen);
      for (int i = 0; i < count; ++i) {
        int query_row = row(qblock, first + i);
        exponentiate(work.scores + i * kSpanLen, in_span(oldest(query_row)),
                     in_span(end_of(qblock, first + i)), round_up_to_lanes(seen),
                     result + i * result_floats_ + value_floats_);
      }
      if (seen) sum_values(result, count, seen);
    }
  }

  // Turns scores [from, end) into unnormalized weights, and the rest of `columns` into zeros.
  static void exponentiate(float* scores, int from, int end, int columns, float* summary) {
    if (from >= end) {
      std::fill_n(scores, columns, 0.f);
      summary[kSumExp] = 0;
      return;
    }
    for (int at = 0; (from > 0 || end < columns) && at < columns; at += kLanes) {
      Vec entries = lane_numbers() + float(at), hidden = splat(-kInfinity);
      store(scores + at,
            if_less(entries, splat(from), hidden, if_less(entries, splat(end), load(scores + at), hidden)));
    }
    summary[kMaxScore] = row_max(scores, columns);
    summary[kSumExp] = exp_row(scores, summary[kMaxScore], 1, scores, columns);
  }

  void start(const QueryBlock& qblock, float* totals) const {
    for (int i = 0; i < qblock.rows * gqa_ratio_; ++i) {
      float* summary = std::fill_n(totals + i * result_floats_, value_floats_, 0.f);
      summary[kMaxScore] = sinks_ ? *sinks_.at(head(qblock, i)) : -kInfinity;
      summary[kSumExp] = sinks_ ? 1 : 0;
    }
  }

  void merge(const QueryBlock& qblock, const float* results, float* totals) const {
    for (int64_t at = 0; at < span_floats(qblock); at += result_floats_)
      accumulate(results + at, totals + at);
  }

  void accumulate(const float* span, float* total) const {
    const float* added = span + value_floats_;
    float* summary = total + value_floats_;
    if (added[kSumExp] == 0) return;
    float top = std::max(summary[kMaxScore], added[kMaxScore]);
    bool is_higher = added[kMaxScore] > summary[kMaxScore];
    Vec smaller = exp(splat((is_higher ? summary : added)[kMaxScore] - top));
    Vec kept = is_higher ? smaller : splat(1), share = is_higher ? splat(1) : smaller;
    for (int at = 0; at < value_floats_; at += kLanes)
      store(total + at, fma(load(span + at), share, load(total + at) * kept));
    summary[kSumExp] = summary[kSumExp] * kept.part[0][0] + added[kSumExp] * share.part[0][0];
    summary[kMaxScore] = top;
  }

  void finish(const QueryBlock& qblock, const float* totals) const {
    for (int i = 0; i < qblock.rows * gqa_ratio_; ++i) {
      const float *total = totals + i * result_floats_, *summary = total + value_floats_;
      scale_row(total, summary[kSumExp] == 0 ? 0 : 1 / summary[kSumExp],
                out_.at(row(qblock, i), head(qblock, i)), out_.width());
      if (lse_) *lse_.at(row(qblock, i), head(qblock, i)) = summary[kMaxScore] + std::log(summary[kSumExp]);
    }
  }

  View q_, keys_, values_, block_table_, req_pool_indices_, seq_lens_, sinks_, indices_, out_, lse_;
  float scale_;
  int window_, chunked_, run_len_, gqa_ratio_, key_floats_, value_floats_, result_floats_;
  bool can_read_in_place_;  // whether the loops of in_place_attention.h can read this cache
  std::vector<QueryBlock> query_blocks_;
  std::vector<Span> split_tiles_;
  std::vector<int> round_ends_;  // the span at which each round of split-KV ends; empty if there is no split
  int round_first_ = 0, round_end_ = 0;  // the spans of the current round
  float* round_results_ = nullptr;
};
REGISTER_OP(attend, Attend);

struct AttendSelected : Attend {
  explicit AttendSelected(const Call& call) : Attend(call, true) {}
};
REGISTER_OP(attend_selected, AttendSelected);

}  // namespace
}  // namespace atomlike
