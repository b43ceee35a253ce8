// The recurrent ops. Prefill computes one token at a time, exactly as decode does, and so gets the same bits.
// So does a token that is replayed from its record (ReplaySSM).
#include "rowmath.h"

namespace atomlike {
namespace {

constexpr int kZeroState = -1;    // mirrors ZERO_STATE in atomlike/protocol/cache_spec.py
constexpr int kPreviousRow = -2;  // mirrors PREVIOUS_ROW in atomlike/ops/batch.py
constexpr int kNoReplay = -1;     // mirrors NO_REPLAY in atomlike/ops/batch.py

// One sequence's tokens in a step. Those that it replays are numbered as if they were the rows before its
// own.
struct Sequence {
  int first_token, first_row, end_row;
  int ring = -1;                        // -1: it neither replays nor records
  int first_position = 0;               // of `first_row`
  int fold_token = 0, fold_write = -1;  // the block that gets the state after this replayed token
};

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
    run_slice(sequence_at(query_start_loc_[sequence], query_start_loc_[sequence + 1]), tile % slices(),
              scratch);
  }

 protected:
  explicit Recurrence(const Call& call)
      : state_reads(call.ints("metadata.state_reads")),
        cache(call.floats("cache")),
        out(call.floats("out")),
        state_writes_(call.ints("metadata.state_writes")),
        records_(call.floats("records")) {
    if (!records_) return;
    req_pool_indices_ = call.ints("metadata.replay.req_pool_indices");
    positions_ = call.ints("metadata.replay.positions");
    state_lens_ = call.ints("metadata.replay.state_lens");
    fold_lens_ = call.ints("metadata.replay.fold_lens");
    fold_writes_ = call.ints("metadata.replay.fold_writes");
  }

  float* record_of(const Sequence& sequence, int token) const {
    int position = sequence.first_position + token - sequence.first_row;
    return records_.at(sequence.ring, position % records_.shape[1]);
  }

  // The block that gets the state after this token, or -1.
  int state_write(const Sequence& sequence, int token) const {
    if (token >= sequence.first_row) return state_writes_.integer(token);
    return token == sequence.fold_token ? sequence.fold_write : -1;
  }

  View state_reads, cache, out;

 private:
  virtual int slices() const = 0;
  virtual void run_slice(const Sequence& sequence, int slice, Scratch& scratch) = 0;

  Sequence sequence_at(int first_row, int end_row) const {
    Sequence sequence{first_row, first_row, end_row};
    if (!records_ || state_lens_.integer(first_row) == kNoReplay) return sequence;
    sequence.ring = req_pool_indices_.integer(first_row);
    sequence.first_position = positions_.integer(first_row);
    sequence.first_token -= sequence.first_position - state_lens_.integer(first_row);
    sequence.fold_token = first_row - 1 - (sequence.first_position - fold_lens_.integer(first_row));
    sequence.fold_write = fold_writes_.integer(first_row);
    return sequence;
  }

  View state_writes_, records_, req_pool_indices_, positions_, state_lens_, fold_lens_, fold_writes_;
  std::vector<int> query_start_loc_;
};

struct CausalConv1d : Recurrence {
  static constexpr int kChannels = 512;  // in a slice

  explicit CausalConv1d(const Call& call)
      : Recurrence(call), x(call.floats("x")), weight(call.floats("weight")) {}

  int slices() const override { return ceil_div(x.width(), kChannels); }
  void run_slice(const Sequence& sequence, int slice, Scratch& scratch) override {
    int first = slice * kChannels, count = std::min(kChannels, x.width() - first);
    int conv_kernel_size = weight.shape[0], block = state_reads.integer(sequence.first_row);
    const float* zeros = std::fill_n(scratch.floats(kChannels), kChannels, 0.f) - kChannels;
    auto input = [&](int token) -> const float* {
      if (token >= sequence.first_row) return x.at(token, first);
      if (token >= sequence.first_token) return record_of(sequence, token) + first;
      if (block == kZeroState) return zeros;
      return cache.at(block, conv_kernel_size - 1 + token - sequence.first_token, first);
    };
    for (int token = sequence.first_token; token < sequence.end_row; ++token) {
      for (int tap = 1, write = state_write(sequence, token); write >= 0 && tap < conv_kernel_size; ++tap)
        std::copy_n(input(token + 1 - conv_kernel_size + tap), count, cache.at(write, tap - 1, first));
      if (token < sequence.first_row) continue;
      each_vec(count, [&](int at, int n) {
        Vec total = splat(0);
        for (int tap = 0; tap < conv_kernel_size; ++tap)
          total = fma(load(input(token + 1 - conv_kernel_size + tap) + at, n),
                      load(weight.at(tap, first + at), n), total);
        store(out.at(token, first + at), total * sigmoid(total), n);
      });
      if (sequence.ring >= 0) std::copy_n(x.at(token, first), count, record_of(sequence, token) + first);
    }
  }

  View x, weight;
};
REGISTER_OP(conv, CausalConv1d);

struct GatedDeltaRule : Recurrence {
  // Where one head's inputs for one token are: in the step's rows, or in a record.
  struct Inputs {
    float *k, *v, *decay, *beta;
  };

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
  void run_slice(const Sequence& sequence, int head, Scratch& scratch) override {
    float *working = scratch.floats(k_head_dim * v_head_dim + 3 * k_head_dim + v_head_dim),
          *query = working + k_head_dim * v_head_dim;
    float *key = query + k_head_dim, *decay_factors = key + k_head_dim, *delta = decay_factors + k_head_dim;
    int block = state_reads.integer(sequence.first_row);
    if (block == kZeroState) std::fill_n(working, k_head_dim * v_head_dim, 0.f);
    const float* before = block == kZeroState ? working : cache.at(block, head);
    for (int token = sequence.first_token; token < sequence.end_row; ++token) {
      bool replayed = token < sequence.first_row;
      Inputs inputs = replayed ? in_record(record_of(sequence, token), head) : in_row(token, head);
      l2_normalize(inputs.k, 1, key);
      compute_decay_factors(inputs.decay, head, decay_factors);
      std::fill_n(delta, v_head_dim, 0.f);
      for (int i = 0; i < k_head_dim; ++i)
        add_scaled(before + i * v_head_dim, decay_factors[i] * key[i], delta, delta, v_head_dim);
      Vec update_gate = sigmoid(splat(*inputs.beta));
      each_vec(v_head_dim, [&](int at, int n) {
        store(delta + at, update_gate * (load(inputs.v + at, n) - load(delta + at, n)), n);
      });
      int write = state_write(sequence, token);
      float* after = write >= 0 ? cache.at(write, head) : working;
      auto update = [&](int i, int at, int n) {
        Vec state =
            fma(splat(key[i]), load(delta + at, n), load(before + i * v_head_dim + at, n) * decay_factors[i]);
        store(after + i * v_head_dim + at, state, n);
        return state;
      };
      if (replayed) {
        for (int i = 0; i < k_head_dim; ++i) each_vec(v_head_dim, [&](int at, int n) { update(i, at, n); });
      } else {
        l2_normalize(q.at(token, head / group()), 1 / std::sqrt(float(k_head_dim)), query);
        float* result = std::fill_n(out.at(token, head), v_head_dim, 0.f) - v_head_dim;
        for (int i = 0; i < k_head_dim; ++i) {
          each_vec(v_head_dim, [&](int at, int n) {
            Vec state = update(i, at, n);
            store(result + at, fma(state, splat(query[i]), load(result + at, n)), n);
          });
        }
        if (sequence.ring >= 0) write_record(inputs, head, record_of(sequence, token));
      }
      before = after;
    }
  }

  int group() const { return v.heads() / k.heads(); }

  Inputs in_row(int row, int head) const {
    return {k.at(row, head / group()), v.at(row, head), decay.at(row, head), beta.at(row, head)};
  }

  Inputs in_record(float* record, int head) const {
    float* values = record + k.heads() * k_head_dim;
    float* decays = values + v.heads() * v_head_dim;
    float* betas = decays + v.heads() * decay.width();
    return {record + head / group() * k_head_dim, values + head * v_head_dim, decays + head * decay.width(),
            betas + head};
  }

  void write_record(const Inputs& inputs, int head, float* record) const {
    Inputs to = in_record(record, head);
    if (head % group() == 0) std::copy_n(inputs.k, k_head_dim, to.k);  // the heads of a group share their key
    std::copy_n(inputs.v, v_head_dim, to.v);
    std::copy_n(inputs.decay, decay.width(), to.decay);
    *to.beta = *inputs.beta;
  }

  void l2_normalize(const float* x, float length, float* to) const {
    scale_row(x, length / std::sqrt(dot(x, x, k_head_dim) + 1e-6f), to, k_head_dim);
  }

  // exp(g): the factor by which this token scales each row of the state.
  void compute_decay_factors(const float* inputs, int head, float* decay_factors) const {
    for (int i = 0; i < decay.width(); ++i) {
      float z = inputs[i] + *decay_bias.at(head, i), r = *rate.at(head);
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
