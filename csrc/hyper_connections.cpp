// The step between two sublayers of a model whose residual is several streams.
#include "rowmath.h"

namespace atomlike {
namespace {

float logistic(float x) { return 1 / (1 + std::exp(-x)); }

// The phases update the streams, project them, and make the next sublayer's input. The projection has a phase
// of its own so that the threads share its matrix even when there is one row.
class MixStreams : public Task {
 public:
  explicit MixStreams(const Call& call)
      : streams_(call.floats("streams")),
        x_(call.floats("x")),
        mixing_(call.floats("mixing")),
        projection_(call.floats("projection")),
        scale_(call.floats("scale")),
        base_(call.floats("base")),
        weight_(call.floats("weight")),
        out_(call.floats("out")),
        total_(call.floats("total")),
        next_mixing_(call.floats("next_mixing")),
        eps_(call.number("eps")),
        mix_eps_(call.number("mix_eps")),
        iterations_(call.number("iterations")),
        hidden_(out_.width()),
        count_(total_.width() / hidden_),
        size_(base_.width()) {}

  int phases() const override { return 3; }
  int prepare(int phase, RunContext& context) override {
    logits_ = context.shared.floats(size_t(context.num_tokens) * size_);
    return tiles_.prepare(context.num_tokens * (phase == 1 ? size_ : 1), total_.width());
  }
  void run(int phase, int tile, Scratch&) override {
    tiles_.each(tile, [&](int i) {
      if (phase == 0) update(i);
      if (phase == 1) logits_[i] = dot(total_.at(i / size_), projection_.at(i % size_), total_.width());
      if (phase == 2) read(i, logits_ + i * size_);
    });
  }

 private:
  void update(int row) const {
    for (int j = 0; j < count_; ++j) {
      float* to = total_.at(row, j * hidden_);
      if (!x_) {
        std::copy_n(streams_.at(row, j * hidden_ % streams_.width()), hidden_, to);
        continue;
      }
      scale_row(x_.at(row), *mixing_.at(row, j), to, hidden_);
      for (int i = 0; i < count_; ++i)
        add_scaled(streams_.at(row, i * hidden_), *mixing_.at(row, (1 + i) * count_ + j), to, to, hidden_);
    }
  }

  void read(int row, float* logits) const {
    float *out = out_.at(row), factor = inverse_rms(total_.at(row), total_.width(), eps_);
    for (int i = 0; i < size_; ++i)
      logits[i] = logits[i] * factor * *scale_.at(std::min(i / count_, 2)) + *base_.at(i);
    std::fill_n(out, hidden_, 0.f);
    for (int i = 0; i < count_; ++i)
      add_scaled(total_.at(row, i * hidden_), logistic(logits[i]) + mix_eps_, out, out, hidden_);
    rms_norm(out, weight_.at(), eps_, out, hidden_);
    if (!next_mixing_) return;
    for (int i = 0; i < count_; ++i) *next_mixing_.at(row, i) = 2 * logistic(logits[count_ + i]);
    sinkhorn(logits + 2 * count_, next_mixing_.at(row, count_));
  }

  void sinkhorn(const float* logits, float* matrix) const {
    for (int i = 0; i < count_; ++i) softmax(logits + i * count_, matrix + i * count_, count_);
    for (int i = 0; i < count_ * count_; ++i) matrix[i] += mix_eps_;
    for (int iteration = 0; iteration < iterations_; ++iteration) {
      for (int i = 0; iteration > 0 && i < count_; ++i) divide_by_sum(matrix + i * count_, 1);
      for (int j = 0; j < count_; ++j) divide_by_sum(matrix + j, count_);
    }
  }

  void divide_by_sum(float* line, int stride) const {
    float total = 0;
    for (int i = 0; i < count_; ++i) total += line[i * stride];
    for (int i = 0; i < count_; ++i) line[i * stride] /= total + mix_eps_;
  }

  View streams_, x_, mixing_, projection_, scale_, base_, weight_, out_, total_, next_mixing_;
  float eps_, mix_eps_;
  int iterations_, hidden_, count_, size_;
  float* logits_ = nullptr;  // [rows, size_]
  RowTiles tiles_;
};
REGISTER_OP(mix_streams, MixStreams);

}  // namespace
}  // namespace atomlike
