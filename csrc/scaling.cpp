// The ops that scale queries and keys by a factor for each row.
#include "rowmath.h"

namespace atomlike {
namespace {

struct QueriesAndKeys : RowTask {
  explicit QueriesAndKeys(const Call& call)
      : q(call.floats("q")), k(call.floats("k")), out(call.floats("out")) {}
  int64_t work_per_row() const override { return q.width() + k.width(); }

  View q, k, out;
};

struct MeanSquares : QueriesAndKeys {
  explicit MeanSquares(const Call& call)
      : QueriesAndKeys(call), q_count(call.number("q_count")), k_count(call.number("k_count")) {}
  void run_row(int row, Scratch&) override {
    *out.at(row, 0) = dot(q.at(row), q.at(row), q.width()) / q_count;
    *out.at(row, 1) = dot(k.at(row), k.at(row), k.width()) / k_count;
  }

  float q_count, k_count;
};
REGISTER_OP(mean_squares, MeanSquares);

struct NormAllHeads : QueriesAndKeys {
  explicit NormAllHeads(const Call& call)
      : QueriesAndKeys(call),
        mean_squares(call.floats("mean_squares")),
        q_weight(call.floats("q_weight")),
        k_weight(call.floats("k_weight")),
        eps(call.number("eps")) {}
  void run_row(int row, Scratch&) override {
    auto factor = [&](int column) { return 1 / std::sqrt(*mean_squares.at(row, column) + eps); };
    weigh_row(q.at(row), factor(0), q_weight.at(), out.at(row), q.width());
    weigh_row(k.at(row), factor(1), k_weight.at(), out.at(row, q.width()), k.width());
  }

  View mean_squares, q_weight, k_weight;
  float eps;
};
REGISTER_OP(norm_all_heads, NormAllHeads);

struct ScaleByPosition : RowTask {
  explicit ScaleByPosition(const Call& call)
      : x(call.floats("x")),
        positions(call.ints("positions")),
        out(call.floats("out")),
        growth(call.number("growth")),
        period(call.number("period")),
        offset(call.number("offset")) {}
  int64_t work_per_row() const override { return x.width(); }
  void run_row(int row, Scratch&) override {
    int periods = (positions.integer(row) + offset) / period;
    scale_row(x.at(row), 1 + growth * std::log1p(float(periods)), out.at(row), x.width());
  }

  View x, positions, out;
  float growth;
  int period, offset;
};
REGISTER_OP(scale_by_position, ScaleByPosition);

}  // namespace
}  // namespace atomlike
