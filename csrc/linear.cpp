// The ops that read one weight matrix.
#include "matmul.h"

namespace atomlike {
namespace {

// One matrix for [T, k], or one for each head of [T, heads, k].
class Linear : public Task {
 public:
  explicit Linear(const Call& call)
      : x_(call.floats("x")), out_(call.floats("out")), weight_(call, "weight") {
    if (x_.dims == 2) bias_ = call.floats("bias");
  }

  int phases() const override { return Products::kPhases; }
  int prepare(int phase, RunContext& context) override {
    if (phase == 0) products_.clear();
    for (int head = 0; phase == 0 && head < x_.heads(); ++head)
      products_.add({x_.at(0, head), x_.stride[0], context.num_tokens, weight_.select(head), bias_.at(),
                     out_.at(0, head), out_.stride[0]});
    return products_.prepare(phase, context);
  }
  void run(int phase, int tile, Scratch& scratch) override { products_.run(phase, tile, scratch); }
  StreamedPanels streamed() const override {
    return {weight_.codes.data, weight_.codes.bytes, weight_.panels() * weight_.stacked};
  }

 private:
  View x_, out_, bias_;
  Weight weight_;
  Products products_;
};
REGISTER_OP(linear, Linear);
REGISTER_OP(head_linear, Linear);

struct Embed : RowTask {
  explicit Embed(const Call& call)
      : ids(call.ints("ids")),
        out(call.floats("out")),
        weight(call, "weight"),
        first(call.number("first")),
        scale(call.number("scale")) {}

  int64_t work_per_row() const override { return weight.k * 4; }
  void run_row(int row, Scratch&) override {
    int id = ids.integer(row) - first;
    if (id >= 0 && id < weight.n) return weight.copy_row(id, scale, out.at(row));
    std::fill_n(out.at(row), weight.k, 0.f);
  }

  View ids, out;
  Weight weight;
  int first;
  float scale;
};
REGISTER_OP(embed, Embed);

}  // namespace
}  // namespace atomlike
