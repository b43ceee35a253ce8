// Per-head norms, rotary embedding and the cache write, in one pass.
#include "kv.h"
#include "rowmath.h"

namespace atomlike {
namespace {

struct RopeWrite : RowTask {
  explicit RopeWrite(const Call& call)
      : q(call.floats("q")),
        k(call.floats("k")),
        v(call.floats("v")),
        q_norm(call.floats("q_norm")),
        k_norm(call.floats("k_norm")),
        angles(call.floats("angles")),
        slot_mapping(call.ints("metadata.slot_mapping")),
        k_cache(call.any("k_cache")),
        v_cache(call.any("v_cache")),
        out(call.floats("out")),
        eps(call.number("eps")),
        rotary_start(call.number("rotary_start")),
        interleaved(call.number("interleaved")) {}

  int64_t work_per_row() const override { return (q.heads() + 2 * k.heads()) * q.width(); }
  void run_row(int row, Scratch& scratch) override {
    for (int head = 0; head < q.heads(); ++head)
      normalize_and_rotate(q, q_norm, row, head, out.at(row, head));
    int slot = slot_mapping.integer(row);
    float* key = scratch.floats(k.width());
    for (int head = 0; slot >= 0 && head < k.heads(); ++head) {
      normalize_and_rotate(k, k_norm, row, head, key);
      write_entry(key, k_cache, slot, head);
      if (v) write_entry(v.at(row, head), v_cache, slot, head);
    }
  }

  void normalize_and_rotate(const View& x, const View& norm, int row, int head, float* to) const {
    if (norm)
      rms_norm(x.at(row, head), norm.at(), eps, to, x.width());
    else
      std::copy_n(x.at(row, head), x.width(), to);
    int half = angles ? angles.width() / 2 : 0;
    float *low = to + rotary_start, *high = low + half;
    if (interleaved) return rotate_neighbours(low, angles.at(row), angles.at(row, half), half);
    each_vec(half, [&](int at, int n) INLINED {
      Vec cos = load(angles.at(row, at), n), sin = load(angles.at(row, half + at), n);
      Vec a = load(low + at, n), b = load(high + at, n);
      store(low + at, a * cos - b * sin, n);
      store(high + at, b * cos + a * sin, n);
    });
  }

  View q, k, v, q_norm, k_norm, angles, slot_mapping, k_cache, v_cache, out;
  float eps;
  int rotary_start;
  bool interleaved;
};
REGISTER_OP(rope_write, RopeWrite);

}  // namespace
}  // namespace atomlike
