// Arithmetic on single rows that several ops share.
#pragma once

#include "task.h"
#include "vec.h"

namespace atomlike {

inline float dot(const float* a, const float* b, int width) {
  Vec total = splat(0);
  each_vec(width, [&](int at, int n) INLINED { total = fma(load(a + at, n), load(b + at, n), total); });
  return sum(total);
}

inline void scale_row(const float* x, float scale, float* out, int width) {
  each_vec(width, [&](int at, int n) INLINED { store(out + at, load(x + at, n) * scale, n); });
}

// out = base + scale * x.
inline void add_scaled(const float* x, float scale, const float* base, float* out, int width) {
  each_vec(width, [&](int at, int n) INLINED {
    store(out + at, fma(load(x + at, n), splat(scale), load(base + at, n)), n);
  });
}

inline float inverse_rms(const float* x, int width, float eps) {
  return 1 / std::sqrt(dot(x, x, width) / width + eps);
}

// out = x * scale * weight.
inline void weigh_row(const float* x, float scale, const float* weight, float* out, int width) {
  each_vec(width, [&](int at, int n)
                      INLINED { store(out + at, load(x + at, n) * scale * load(weight + at, n), n); });
}

inline void rms_norm(const float* x, const float* weight, float eps, float* out, int width) {
  weigh_row(x, inverse_rms(x, width, eps), weight, out, width);
}

// Ignores NaN.
inline float row_max(const float* x, int width) {
  Vec best = splat(-kInfinity);
  each_vec(width, [&](int at, int n) INLINED { best = max(best, load(x + at, n, -kInfinity)); });
  return largest(best);
}

// out = exp((x - shift) * scale); returns the sum.
inline float exp_row(const float* x, float shift, float scale, float* out, int width) {
  Vec total = splat(0);
  each_vec(width, [&](int at, int n) INLINED {
    Vec exps = exp((load(x + at, n, -kInfinity) - shift) * scale);
    store(out + at, exps, n);
    total = total + exps;
  });
  return sum(total);
}

inline void softmax(const float* x, float* out, int width) {
  scale_row(out, 1 / exp_row(x, row_max(x, width), 1, out, width), out, width);
}

// Turns neighbouring features by their angles, the other way if `direction` is -1.
inline void rotate_neighbours(float* x, const float* cos, const float* sin, int pairs, float direction = 1) {
  for (int i = 0; i < pairs; ++i) {
    float a = x[2 * i], b = x[2 * i + 1], turn = direction * sin[i];
    x[2 * i] = a * cos[i] - b * turn;
    x[2 * i + 1] = b * cos[i] + a * turn;
  }
}

class Activation {
 public:
  explicit Activation(const Call& call) : a_(call.number("activation.a")), b_(call.number("activation.b")) {
    static const std::map<std::string, Kind> kinds = {
        {"silu", kSilu},       {"sigmoid", kSigmoid},          {"gelu", kGelu}, {"product", kProduct},
        {"clamped", kClamped}, {"clamped_silu", kClampedSilu}, {"situ", kSitu}};
    kind_ = kinds.at(call.text("activation.kind"));
  }

  void apply(const float* gate, bool one_gate, const float* up, float* out, int width) const {
    const Activation own = *this;  // a copy, which no store can alias
    each_vec(width, [=](int at, int n) INLINED {
      store(out + at, own.of(one_gate ? splat(*gate) : load(gate + at, n), load(up + at, n)), n);
    });
  }

 private:
  enum Kind { kSilu, kSigmoid, kGelu, kProduct, kClamped, kClampedSilu, kSitu };

  INLINE Vec of(Vec gate, Vec up) const {
    if (kind_ == kSilu) return gate * sigmoid(gate) * up;
    if (kind_ == kSigmoid) return sigmoid(gate) * up;
    // (1 + tanh(x)) / 2 is sigmoid(2 x), so these constants are twice those of GELU's definition.
    if (kind_ == kGelu) return gate * sigmoid(gate * (gate * gate * 0.0713548163f + 1.5957691216f)) * up;
    if (kind_ == kProduct) return gate * up;
    if (kind_ == kSitu) return tanh(gate / a_) * a_ * sigmoid(gate) * (tanh(up / b_) * b_);
    gate = min(gate, splat(b_));
    up = max(min(up, splat(b_)), splat(-b_));
    return kind_ == kClampedSilu ? gate * sigmoid(gate) * up : gate * sigmoid(gate * a_) * (up + 1);
  }

  Kind kind_;
  float a_, b_;
};

}  // namespace atomlike
