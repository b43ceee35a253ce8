// The recurrent ops. Prefill computes one token at a time, exactly as decode does, and so gets the same bits.
#include "rowmath.h"

namespace atomlike {
namespace {

constexpr int kZeroState = -1;    // mirrors ZERO_STATE in atomlike/protocol/cache_spec.py
constexpr int kPreviousRow = -2;  // mirrors PREVIOUS_ROW in atomlike/ops/batch.py

// A tile takes one slice of the state through all the rows of one sequence.
class Recurrence : public Task {
 public:
  int prepare(int, RunContext& context) final {
    query_start_loc_.clear();
    for (int row = 0; row < context.num_tokens; ++row)
      if (state_reads.integer(row) != kPreviousRow) query_start_loc_.push_back(row);
    query_start_loc_.push_back(context.num_tokens);
    return (query_start_loc_.size() - 1) * slices();
  }
  void run(int, int tile, Scratch& scratch) final {
    int sequence = tile / slices();
    run_slice(query_start_loc_[sequence], query_start_loc_[sequence + 1], tile % slices(), scratch);
  }

 protected:
  explicit Recurrence(const Call& call)
      : state_reads(call.ints("metadata.state_reads")),
        state_writes(call.ints("metadata.state_writes")),
        cache(call.floats("cache")),
        out(call.floats("out")) {}

  View state_reads, state_writes, cache, out;

 private:
  virtual int slices() const = 0;
  virtual void run_slice(int first_row, int end_row, int slice, Scratch& scratch) = 0;
  std::vector<int> query_start_loc_;
};

struct CausalConv1d : Recurrence {
  static constexpr int kChannels = 512;  // in a slice

  explicit CausalConv1d(const Call& call)
      : Recurrence(call), x(call.floats("x")), weight(call.floats("weight")) {}

  int slices() const override { return ceil_div(x.width(), kChannels); }
  void run_slice(int first_row, int end_row, int slice, Scratch& scratch) override {
    int first = slice * kChannels, count = std::min(kChannels, x.width() - first);
    int conv_kernel_size = weight.shape[0], block = state_reads.integer(first_row);
    const float* zeros = std::fill_n(scratch.floats(kChannels), kChannels, 0.f) - kChannels;
    auto input = [&](int row) -> const float* {
      if (row >= first_row) return x.at(row, first);
      return block == kZeroState ? zeros : cache.at(block, conv_kernel_size - 1 + row - first_row, first);
    };
    for (int row = first_row; row < end_row; ++row) {
      each_vec(count, [&](int at, int n) {
        Vec total = splat(0);
        for (int tap = 0; tap < conv_kernel_size; ++tap)
          total = fma(load(input(row + 1 - conv_kernel_size + tap) + at, n),
                      load(weight.at(tap, first + at), n), total);
        store(out.at(row, first + at), total * sigmoid(total), n);
      });
      for (int tap = 1; state_writes.integer(row) >= 0 && tap < conv_kernel_size; ++tap)
        std::copy_n(input(row + 1 - conv_kernel_size + tap), count,
                    cache.at(state_writes.integer(row), tap - 1, first));
    }
  }

  View x, weight;
};
REGISTER_OP(conv, CausalConv1d);

struct GatedDeltaRule : Recurrence {
  explicit GatedDeltaRule(const Call& call)
      : Recurrence(call),
        q(call.floats("q")),
        k(call.floats("k")),
        v(call.floats("v")),
        decay(call.floats("decay")),
        beta(call.floats("beta")),
        decay_bias(call.floats("decay_bias")),
        rate(call.floats("rate")),
        bound(call.number("bound")),
        k_head_dim(k.width()),
        v_head_dim(v.width()) {}

  int slices() const override { return v.heads(); }
  void run_slice(int first_row, int end_row, int head, Scratch& scratch) override {
    float *working = scratch.floats(k_head_dim * v_head_dim + 3 * k_head_dim + v_head_dim),
          *query = working + k_head_dim * v_head_dim;
    float *key = query + k_head_dim, *decay_factors = key + k_head_dim, *delta = decay_factors + k_head_dim;
    int block = state_reads.integer(first_row), key_head = head / (v.heads() / k.heads());
    if (block == kZeroState) std::fill_n(working, k_head_dim * v_head_dim, 0.f);
    const float* before = block == kZeroState ? working : cache.at(block, head);
    for (int row = first_row; row < end_row; ++row) {
      l2_normalize(q.at(row, key_head), 1 / std::sqrt(float(k_head_dim)), query);
      l2_normalize(k.at(row, key_head), 1, key);
      compute_decay_factors(row, head, decay_factors);
      std::fill_n(delta, v_head_dim, 0.f);
      for (int i = 0; i < k_head_dim; ++i)
        add_scaled(before + i * v_head_dim, decay_factors[i] * key[i], delta, delta, v_head_dim);
      Vec update_gate = sigmoid(splat(*beta.at(row, head)));
      each_vec(v_head_dim, [&](int at, int n) {
        store(delta + at, update_gate * (load(v.at(row, head, at), n) - load(delta + at, n)), n);
      });
      float* after = state_writes.integer(row) >= 0 ? cache.at(state_writes.integer(row), head) : working;
      float* result = std::fill_n(out.at(row, head), v_head_dim, 0.f) - v_head_dim;
      for (int i = 0; i < k_head_dim; ++i) {
        each_vec(v_head_dim, [&](int at, int n) {
          Vec state = fma(splat(key[i]), load(delta + at, n),
                          load(before + i * v_head_dim + at, n) * decay_factors[i]);
          store(after + i * v_head_dim + at, state, n);
          store(result + at, fma(state, splat(query[i]), load(result + at, n)), n);
        });
      }
      before = after;
    }
  }

  void l2_normalize(const float* x, float length, float* to) const {
    scale_row(x, length / std::sqrt(dot(x, x, k_head_dim) + 1e-6f), to, k_head_dim);
  }

  // exp(g): the factor by which this token scales each row of the state.
  void compute_decay_factors(int row, int head, float* decay_factors) const {
    for (int i = 0; i < decay.width(); ++i) {
      float z = *decay.at(row, head, i) + *decay_bias.at(head, i), r = *rate.at(head);
      float softplus = std::isnan(bound) && z < 20 ? std::log1p(std::exp(z)) : z;
      decay_factors[i] = std::exp(std::isnan(bound) ? -r * softplus : bound / (1 + std::exp(-r * z)));
    }
    std::fill(decay_factors + decay.width(), decay_factors + k_head_dim, decay_factors[0]);
  }

  View q, k, v, decay, beta, decay_bias, rate;
  float bound;  // NaN: none
  int k_head_dim, v_head_dim;
};
REGISTER_OP(delta, GatedDeltaRule);

}  // namespace
}  // namespace atomlike
