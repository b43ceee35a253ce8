// Mixture of experts: routing, and the grouped products.
#include "matmul.h"
#include "rowmath.h"

namespace atomlike {
namespace {

// Returns the index of the first largest score, and marks it as taken by setting it to -inf.
int pop_best(float* scores, int count) {
  float* best = std::max_element(scores, scores + count);
  *best = -kInfinity;
  return best - scores;
}

// Replaces NaN and -inf by the lowest finite float. Such an expert ranks last but does not look taken, so the
// ids are valid whatever the logits are.
float selectable(float score) { return score > -kInfinity ? score : std::numeric_limits<float>::lowest(); }

float sqrt_softplus(float x) { return std::sqrt(std::max(x, 0.f) + std::log1p(std::exp(-std::fabs(x)))); }

struct SelectExperts : RowTask {
  explicit SelectExperts(const Call& call)
      : logits(call.floats("logits")),
        bias(call.floats("bias")),
        ids(call.ints("ids")),
        weights(call.floats("weights")),
        table(call.ints("table")),
        token_ids(call.ints("token_ids")),
        experts(logits.width()),
        groups(call.number("routing.groups")),
        top_groups(call.number("routing.top_groups")),
        by_softmax(call.text("routing.scoring") == "softmax"),
        by_sigmoid(call.text("routing.scoring") == "sigmoid"),
        renormalize(call.number("routing.renormalize")),
        scale(call.number("routing.scale")) {}

  int64_t work_per_row() const override { return experts * ids.width(); }
  void run_row(int row, Scratch& scratch) override {
    float *scores = scratch.floats(2 * experts + groups), *biased = scores + experts;
    if (by_softmax)
      softmax(logits.at(row), scores, experts);
    else if (by_sigmoid)
      each_vec(experts, [&](int at, int n) { store(scores + at, sigmoid(load(logits.at(row, at), n)), n); });
    else
      std::transform(logits.at(row), logits.at(row, experts), scores, sqrt_softplus);
    for (int i = 0; i < experts; ++i) biased[i] = selectable(scores[i] + (bias ? *bias.at(i) : 0));
    if (groups > 1) mask_unchosen_groups(biased, biased + experts);
    float total = 0;
    for (int k = 0; k < ids.width(); ++k) {
      int expert = *ids.at<int32_t>(row, k) = table ? listed(row, k) : pop_best(biased, experts);
      total += *weights.at(row, k) = scores[expert] * (table ? listed(row, ids.width() + k) : 1);
    }
    scale_row(weights.at(row), renormalize ? scale / (total + 1e-20f) : scale, weights.at(row), ids.width());
  }

  int listed(int row, int column) const {
    return table.integer(std::clamp<int64_t>(token_ids.integer(row), 0, table.shape[0] - 1), column);
  }

  void mask_unchosen_groups(float* biased, float* group_scores) const {
    int size = experts / groups;
    for (int group = 0; group < groups; ++group) {
      float best[2] = {0, 0};
      std::partial_sort_copy(biased + group * size, biased + (group + 1) * size, best, best + 2,
                             std::greater<>());
      group_scores[group] = selectable(best[0] + best[1]);
    }
    for (int kept = 0; kept < top_groups; ++kept) pop_best(group_scores, groups);
    for (int group = 0; group < groups; ++group)
      if (group_scores[group] > -kInfinity) std::fill_n(biased + group * size, size, -kInfinity);
  }

  View logits, bias, ids, weights, table, token_ids;
  int experts, groups, top_groups;
  bool by_softmax, by_sigmoid, renormalize;
  float scale;
};
REGISTER_OP(route, SelectExperts);

// Each (token, chosen expert) pair gets a row in scratch buffers that are sorted by expert, so that an
// expert's weights are read once in a step. `sorted_rows_` maps each pair to that row, or to -1 if the expert
// belongs to another rank.
class FusedMoE : public Task {
 public:
  explicit FusedMoE(const Call& call)
      : x_(call.floats("x")),
        ids_(call.ints("ids")),
        weights_(call.floats("weights")),
        out_(call.floats("out")),
        gate_up_bias_(call.floats("gate_up_bias")),
        down_bias_(call.floats("down_bias")),
        gate_up_(call, "gate_up"),
        down_(call, "down"),
        activation_(call),
        first_expert_(call.number("first")),
        top_k_(ids_.width()),
        hidden_stride_(padded(std::max(gate_up_.k, down_.n))),
        intermediate_stride_(padded(gate_up_.n)) {}

  int phases() const override { return kCombine + 1; }

  int prepare(int phase, RunContext& context) override {
    if (phase == kGather) sort_by_expert(context);
    if (phase == kActivate) return tiles_.prepare(expert_start_.back(), down_.k);
    if (phase == kGather || phase == kCombine) return tiles_.prepare(context.num_tokens, top_k_ * gate_up_.k);
    if (phase == kRoundUp || phase == kRoundDown) list_products(phase == kRoundUp);
    return products_.prepare(products_phase(phase), context);
  }

  void run(int phase, int tile, Scratch& scratch) override {
    if (phase != kGather && phase != kActivate && phase != kCombine)
      return products_.run(products_phase(phase), tile, scratch);
    tiles_.each(tile, [&](int i) {
      if (phase == kActivate)
        return activation_.apply(intermediate(i), false, intermediate(i) + down_.k, intermediate(i), down_.k);
      if (phase == kCombine) std::fill_n(out_.at(i), down_.n, 0.f);
      for (int k = 0; k < top_k_; ++k) {
        int sorted_row = sorted_rows_[i * top_k_ + k];
        if (sorted_row < 0) continue;
        if (phase == kGather)
          std::copy_n(x_.at(i), gate_up_.k, hidden(sorted_row));
        else
          add_scaled(hidden(sorted_row), *weights_.at(i, k), out_.at(i), out_.at(i), down_.n);
      }
    });
  }

 private:
  enum Phase { kGather, kRoundUp, kUp, kActivate, kRoundDown, kDown, kCombine };
  static int products_phase(int phase) { return phase - (phase < kActivate ? kRoundUp : kRoundDown); }

  // One spare cache line keeps rows of a power-of-two width out of the same cache set.
  static int64_t padded(int width) { return (ceil_div(width, kLanes) + 1) * kLanes; }
  // This holds the expert's input at first, and later its output.
  float* hidden(int sorted_row) const { return memory_ + sorted_row * hidden_stride_; }
  float* intermediate(int sorted_row) const {
    return hidden(expert_start_.back()) + sorted_row * intermediate_stride_;
  }

  void list_products(bool up) {
    products_.clear();
    for (int expert = 0; expert < down_.stacked; ++expert) {
      int sorted_row = expert_start_[expert], count = expert_start_[expert + 1] - sorted_row;
      if (count == 0) continue;
      if (up)
        products_.add({hidden(sorted_row), hidden_stride_, count, gate_up_.select(expert),
                       gate_up_bias_.at(expert), intermediate(sorted_row), intermediate_stride_});
      else
        products_.add({intermediate(sorted_row), intermediate_stride_, count, down_.select(expert),
                       down_bias_.at(expert), hidden(sorted_row), hidden_stride_});
    }
  }

  void sort_by_expert(RunContext& context) {
    sorted_rows_.resize(context.num_tokens * top_k_);
    expert_start_.assign(down_.stacked + 1, 0);
    for (size_t pair = 0; pair < sorted_rows_.size(); ++pair) {
      int expert = ids_.integer(pair / top_k_, pair % top_k_) - first_expert_;
      sorted_rows_[pair] = expert >= 0 && expert < down_.stacked ? expert : -1;
      if (sorted_rows_[pair] >= 0) ++expert_start_[expert];
    }
    for (int expert = 0; expert < down_.stacked; ++expert) expert_start_[expert + 1] += expert_start_[expert];
    for (int& sorted_row : sorted_rows_)
      if (sorted_row >= 0)
        sorted_row = --expert_start_[sorted_row];  // counts down from each expert's end to its start
    memory_ = context.shared.floats(expert_start_.back() * (hidden_stride_ + intermediate_stride_));
  }

  View x_, ids_, weights_, out_, gate_up_bias_, down_bias_;
  Weight gate_up_, down_;
  Activation activation_;
  int first_expert_, top_k_;
  int64_t hidden_stride_, intermediate_stride_;
  std::vector<int> sorted_rows_, expert_start_;
  float* memory_ = nullptr;
  RowTiles tiles_;
  Products products_;
};
REGISTER_OP(experts, FusedMoE);

}  // namespace
}  // namespace atomlike
