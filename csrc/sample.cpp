// Samples a token from a row of logits without sorting them. Throughout, `probs` are unnormalized
// probabilities, scaled so that the largest is 1.
#include "rowmath.h"

namespace atomlike {
namespace {

struct Settings {
  float temperature, top_k, top_p, min_p, uniform;
};

// The largest logit, or NaN if any logit is NaN or +inf.
float max_or_nan(const float* logits, int count) {
  Vec best = splat(-kInfinity), nan_check = splat(0);
  each_vec(count, [&](int at, int n) {
    Vec values = load(logits + at, n, -kInfinity);
    best = max(best, values);
    nan_check = nan_check + max(values, splat(0)) * 0;
  });
  return largest(best) + sum(nan_check);
}

int first_equal(const float* values, int count, float wanted) {
  int at = 0;
  while (largest(load(values + at, count - at, -kInfinity)) < wanted) at += kLanes;
  return std::find(values + at, values + count, wanted) - values;
}

INLINE Vec at_least(Vec probs, float threshold) { return if_less(probs, splat(threshold), splat(0), probs); }

// The sum, or the number, of the probs at or above a positive `threshold`.
float measure(const float* probs, int count, float threshold, bool by_count) {
  Vec total = splat(0);
  each_vec(count, [&](int at, int n) {
    Vec values = load(probs + at, n);
    total = total + if_less(values, splat(threshold), splat(0), by_count ? splat(1) : values);
  });
  return sum(total);
}

// Finds the highest threshold, no lower than the given one, at which `measure` is still at least `wanted`.
// Positive floats are ordered as their bits are, so this bisects the bits. Once the range is narrow, it
// copies the probs that can still count into `spare`, and reads only those.
float raise_threshold(const float* probs, int count, float threshold, float wanted, bool by_count,
                      float* spare) {
  constexpr float kAboveAll = 1.001f;
  uint32_t low = read<uint32_t>(&threshold), high = read<uint32_t>(&kAboveAll);
  for (int round = 1; high - low > 1; ++round) {
    uint32_t middle = low + (high - low) / 2;
    (measure(probs, count, read<float>(&middle), by_count) >= wanted ? low : high) = middle;
    threshold = read<float>(&low);
    if (round != 7) continue;  // by now the threshold is known to a factor of two
    int kept = 0;
    each_vec(count, [&](int at, int n) {
      if (largest(load(probs + at, n)) < threshold) return;
      for (int i = at; i < at + n; ++i) kept += (spare[kept] = probs[i]) >= threshold;
    });
    probs = spare;
    count = kept;
  }
  return threshold;
}

int draw(const float* probs, int count, float threshold, float uniform) {
  auto mass = [&](int at) { return sum(at_least(load(probs + at, count - at), threshold)); };
  double total = 0;
  for (int at = 0; at < count; at += kLanes) total += mass(at);
  double left = total * uniform;
  int chosen = 0;
  for (int at = 0; at < count && left >= 0; at += kLanes) {
    double here = mass(at);
    if (here > 0) chosen = at;
    left -= here;
  }
  left += mass(chosen);
  int token = chosen;
  for (int i = chosen; i < std::min(count, chosen + kLanes) && left >= 0; ++i)
    if (probs[i] >= threshold) left -= probs[token = i];
  return token;
}

struct Sample : RowTask {
  explicit Sample(const Call& call)
      : logits(call.floats("logits")), settings(call.floats("settings")), out(call.ints("out")) {}

  int64_t work_per_row() const override { return logits.width(); }
  void run_row(int row, Scratch& scratch) override {
    *out.at<int32_t>(row) = choose(logits.at(row), logits.width(), read<Settings>(settings.at(row)), scratch);
  }

  static int choose(const float* logits, int count, Settings s, Scratch& scratch) {
    float top = max_or_nan(logits, count);
    if (!std::isfinite(top)) return -1;
    if (!std::isfinite(1 / s.temperature)) return first_equal(logits, count, top);
    float *probs = scratch.floats(2 * count + 1), *spare = probs + count;
    exp_row(logits, top, 1 / s.temperature, probs, count);
    float threshold = std::numeric_limits<float>::min();
    if (s.top_k > 0 && s.top_k < count)
      threshold = raise_threshold(probs, count, threshold, s.top_k, true, spare);
    if (s.top_p < 1)
      threshold = raise_threshold(probs, count, threshold, s.top_p * measure(probs, count, threshold, false),
                                  false, spare);
    return draw(probs, count, std::min(std::max(threshold, s.min_p), 1.f), s.uniform);
  }

  View logits, settings, out;
};
REGISTER_OP(sample, Sample);

struct LogSumExp : RowTask {
  explicit LogSumExp(const Call& call) : logits(call.floats("logits")), out(call.floats("out")) {}

  int64_t work_per_row() const override { return logits.width(); }
  void run_row(int row, Scratch& scratch) override {
    int count = logits.width();
    float top = row_max(logits.at(row), count);
    *out.at(row) = top + std::log(exp_row(logits.at(row), top, 1, scratch.floats(count), count));
  }

  View logits, out;
};
REGISTER_OP(log_sum_exp, LogSumExp);

}  // namespace
}  // namespace atomlike
