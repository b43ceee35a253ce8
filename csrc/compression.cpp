// The ops of compressed attention.
#include "kv.h"
#include "rowmath.h"

namespace atomlike {
namespace {

struct Rotate : RowTask {
  explicit Rotate(const Call& call)
      : x(call.floats("x")),
        angles(call.floats("angles")),
        out(call.floats("out")),
        lse(call.floats("lse")),
        other(call.floats("other")),
        other_lse(call.floats("other_lse")),
        direction(call.number("backwards") ? -1 : 1) {}

  int64_t work_per_row() const override { return x.heads() * x.width(); }
  void run_row(int row, Scratch&) override {
    int width = x.width(), pairs = angles.width() / 2;
    for (int head = 0; head < x.heads(); ++head) {
      float* to = out.at(row, head);
      float share = other ? 1 / (1 + std::exp(*lse.at(row, head) - *other_lse.at(row, head))) : 0;
      scale_row(x.at(row, head), 1 - share, to, width);
      if (other) add_scaled(other.at(row, head), share, to, to, width);
      rotate_neighbours(to + width - 2 * pairs, angles.at(row), angles.at(row, pairs), pairs, direction);
    }
  }

  View x, angles, out, lse, other, other_lse;
  float direction;
};
REGISTER_OP(rotate, Rotate);

// The first phase stores the rows in `tails`. The second pools from there alone, so an entry does not depend
// on which of its tokens came in this step.
class Compress : public Task {
 public:
  explicit Compress(const Call& call)
      : values_(call.floats("values")),
        gates_(call.floats("gates")),
        position_bias_(call.floats("position_bias")),
        norm_(call.floats("norm")),
        frequencies_(call.floats("frequencies")),
        block_table_(call.ints("metadata.block_table")),
        req_pool_indices_(call.ints("metadata.req_pool_indices")),
        seq_lens_(call.ints("metadata.seq_lens")),
        tail_slots_(call.ints("metadata.slot_mapping")),
        tails_(call.floats("tails")),
        slots_(call.ints("slot_mapping")),
        cache_(call.any("cache")),
        eps_(call.number("eps")),
        ratio_(position_bias_.shape[0]),
        width_(values_.width()),
        head_dim_(norm_.width()) {}

  int phases() const override { return 2; }
  int prepare(int, RunContext& context) override { return tiles_.prepare(context.num_tokens, 2 * width_); }
  void run(int phase, int tile, Scratch& scratch) override {
    tiles_.each(tile, [&](int row) { phase ? write_group(row, scratch) : store_tail(row); });
  }

 private:
  void store_tail(int row) const {
    int slot = tail_slots_.integer(row), block_size = tails_.shape[1];
    if (slot < 0) return;
    float* rest = std::copy_n(values_.at(row), width_, tails_.at(slot / block_size, slot % block_size));
    std::copy_n(gates_.at(row), width_, rest);
  }

  void write_group(int row, Scratch& scratch) const {
    if (slots_.integer(row) < 0) return;
    int start = seq_lens_.integer(row) - ratio_, pairs = frequencies_.width();
    float *entry = scratch.floats(3 * head_dim_), *cos = entry + head_dim_, *sin = cos + pairs;
    pool(req_pool_indices_.integer(row), start, entry);
    rms_norm(entry, norm_.at(), eps_, entry, head_dim_);
    for (int i = 0; i < pairs; ++i) {
      float angle = float(start) * *frequencies_.at(i);
      cos[i] = std::cos(angle);
      sin[i] = std::sin(angle);
    }
    rotate_neighbours(entry + head_dim_ - 2 * pairs, cos, sin, pairs);
    write_entry(entry, cache_, slots_.integer(row));
  }

  // Pools the group that begins at position `start`. `entry` has room for three rows of `head_dim_`.
  void pool(int sequence, int start, float* entry) const {
    float *largest = entry + head_dim_, *total = largest + head_dim_;
    std::fill_n(entry, 3 * head_dim_, 0.f);
    std::fill_n(largest, head_dim_, -kInfinity);
    each_gate(sequence, start, [&](Vec gate, const float*, int at, int n) INLINED {
      store(largest + at, max(load(largest + at, n), gate), n);
    });
    each_gate(sequence, start, [&](Vec gate, const float* values, int at, int n) INLINED {
      Vec weight = exp(gate - load(largest + at, n));
      store(total + at, load(total + at, n) + weight, n);
      store(entry + at, fma(weight, load(values + at, n), load(entry + at, n)), n);
    });
    each_vec(head_dim_,
             [&](int at, int n) { store(entry + at, load(entry + at, n) / load(total + at, n), n); });
  }

  // Calls f(biased gates, the token's values, at, n) on each vector of each token that the softmax covers.
  template <class F>
  void each_gate(int sequence, int start, F f) const {
    int block_size = tails_.shape[1], first = width_ > head_dim_ ? std::max(start - ratio_, 0) : start;
    for (int position = first; position < start + ratio_; ++position) {
      int half = position < start ? 0 : width_ - head_dim_;
      int block = block_table_.integer(sequence, position / block_size);
      const float* values = tails_.at(block, position % block_size) + half;
      const float* bias = position_bias_.at(position % ratio_, half);
      each_vec(head_dim_, [&](int at, int n) INLINED {
        f(load(values + width_ + at, n) + load(bias + at, n), values, at, n);
      });
    }
  }

  View values_, gates_, position_bias_, norm_, frequencies_, block_table_, req_pool_indices_, seq_lens_;
  View tail_slots_, tails_, slots_, cache_;
  float eps_;
  int ratio_, width_, head_dim_;
  RowTiles tiles_;
};
REGISTER_OP(compress, Compress);

}  // namespace
}  // namespace atomlike
