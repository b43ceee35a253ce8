// The small ops, which work row by row.
#include "rowmath.h"

namespace atomlike {
namespace {

// A row task whose work is in proportion to its output.
struct Rowwise : RowTask {
  explicit Rowwise(const Call& call) : out(call.floats("out")), heads(out.heads()), width(out.width()) {}
  int64_t work_per_row() const override { return heads * width; }

  View out;
  int heads, width;
};

struct Take : Rowwise {
  explicit Take(const Call& call) : Rowwise(call), x(call.floats("x")), rows(call.ints("rows")) {}
  void run_row(int row, Scratch&) override { std::copy_n(x.at(rows.integer(row)), width, out.at(row)); }

  View x, rows;
};
REGISTER_OP(take, Take);

struct Add : Rowwise {
  explicit Add(const Call& call)
      : Rowwise(call), x(call.floats("x")), residual(call.floats("residual")), scale(call.number("scale")) {}
  void run_row(int row, Scratch&) override {
    for (int head = 0; head < heads; ++head)
      add_scaled(x.at(row, head), scale, residual.at(row, head), out.at(row, head), width);
  }

  View x, residual;
  float scale;
};
REGISTER_OP(add, Add);

struct Concat : Rowwise {
  explicit Concat(const Call& call) : Rowwise(call), left(call.floats("left")), right(call.floats("right")) {}
  void run_row(int row, Scratch&) override {
    for (int head = 0; head < heads; ++head) {
      float* rest = std::copy_n(left.at(row, head), left.width(), out.at(row, head));
      std::copy_n(right.at(row, head), right.width(), rest);
    }
  }

  View left, right;
};
REGISTER_OP(concat, Concat);

struct RMSNorm : Rowwise {
  explicit RMSNorm(const Call& call)
      : Rowwise(call), x(call.floats("x")), weight(call.floats("weight")), eps(call.number("eps")) {}
  void run_row(int row, Scratch&) override {
    for (int head = 0; head < heads; ++head)
      rms_norm(x.at(row, head), weight.at(), eps, out.at(row, head), width);
  }

  View x, weight;
  float eps;
};
REGISTER_OP(norm, RMSNorm);

struct AddRMSNorm : RMSNorm {
  explicit AddRMSNorm(const Call& call)
      : RMSNorm(call),
        residual(call.floats("residual")),
        total(call.floats("total")),
        scale(call.number("scale")) {}
  void run_row(int row, Scratch&) override {
    add_scaled(x.at(row), scale, residual.at(row), total.at(row), width);
    rms_norm(total.at(row), weight.at(), eps, out.at(row), width);
  }

  View residual, total;
  float scale;
};
REGISTER_OP(add_norm, AddRMSNorm);

struct Activate : Rowwise {
  explicit Activate(const Call& call)
      : Rowwise(call), gate(call.floats("gate")), up(call.floats("up")), activation(call) {}
  void run_row(int row, Scratch&) override {
    for (int head = 0; head < heads; ++head)
      activation.apply(gate.at(row, head), gate.width() == 1, up.at(row, head), out.at(row, head), width);
  }

  View gate, up;
  Activation activation;
};
REGISTER_OP(activate, Activate);

struct Angles : Rowwise {
  explicit Angles(const Call& call)
      : Rowwise(call),
        positions(call.ints("positions")),
        frequencies(call.floats("frequencies")),
        scale(call.number("scale")) {}
  void run_row(int row, Scratch&) override {
    for (int i = 0; i < width / 2; ++i) {
      float angle = float(positions.integer(row)) * *frequencies.at(i);
      *out.at(row, i) = std::cos(angle) * scale;
      *out.at(row, width / 2 + i) = std::sin(angle) * scale;
    }
  }

  View positions, frequencies;
  float scale;
};
REGISTER_OP(angles, Angles);

// out = the sum of vector(i), weighted by the softmax of `scores`.
template <class Vector>
void softmax_weighted_sum(float* scores, int count, Vector vector, float* out, int width) {
  softmax(scores, scores, count);
  std::fill_n(out, width, 0.f);
  for (int i = 0; i < count; ++i) add_scaled(vector(i), scores[i], out, out, width);
}

struct AttentionResidual : Rowwise {
  explicit AttentionResidual(const Call& call)
      : Rowwise(call),
        vectors(call.list("vectors")),
        weight(call.floats("weight")),
        eps(call.number("eps")) {}
  void run_row(int row, Scratch& scratch) override {
    float* scores = scratch.floats(vectors.size());
    auto vector = [&](int i) { return vectors[i].at(row); };
    for (size_t i = 0; i < vectors.size(); ++i)
      scores[i] = dot(vector(i), weight.at(), width) * inverse_rms(vector(i), width, eps);
    softmax_weighted_sum(scores, vectors.size(), vector, out.at(row), width);
  }

  std::vector<View> vectors;
  View weight;
  float eps;
};
REGISTER_OP(mix, AttentionResidual);

struct MergeAttnStates : Rowwise {
  explicit MergeAttnStates(const Call& call)
      : Rowwise(call), parts(call.floats("parts")), lse(call.floats("lse")) {}
  void run_row(int row, Scratch& scratch) override {
    int count = parts.shape[1];
    float* scores = scratch.floats(count);
    for (int head = 0; head < heads; ++head) {
      for (int i = 0; i < count; ++i) scores[i] = *lse.at(row, i, head);
      softmax_weighted_sum(
          scores, count, [&](int i) { return parts.at(row, i, head); }, out.at(row, head), width);
    }
  }

  View parts, lse;
};
REGISTER_OP(merge, MergeAttnStates);

}  // namespace
}  // namespace atomlike
