// The activations that kernels apply, and their derivatives. cdkernels/ops/_activations.py has the
// same table.
#pragma once

#include "common/exp.h"

namespace cdk {
inline namespace CDK_ISA {

CDK_INLINE Vec sigmoid(Vec y) {
  const Vec small = exp_nonpositive(-absolute(y));
  return (y < 0 ? (y < -87 ? Vec{} : small) : broadcast(1)) / (1 + small);
}

// The standard normal distribution, by formula 7.1.26 of Abramowitz and Stegun: to within 1e-7.
struct Normal {
  CDK_INLINE explicit Normal(Vec y) {
    const Vec bell = absolute(y) > 13 ? Vec{} : exp_nonpositive(-0.5f * y * y);
    const Vec t = 1 / (1 + 0.3275911f * 0.70710678f * absolute(y));
    Vec series = broadcast(1.061405429f);
    for (const float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
      series = series * t + term;
    }
    const Vec tail = 0.5f * series * t * bell;
    below = y < 0 ? tail : 1 - tail;
    density = 0.39894228f * bell;
  }

  Vec below, density;
};

// The commonest activations, without a branch.
constexpr bool is_clamp(Activation activation) { return activation <= Activation::relu6; }

struct Clamp {
  explicit Clamp(Activation activation)
      : low(activation == Activation::none ? -kInfinity : 0),
        high(activation == Activation::relu6 ? 6 : kInfinity) {}

  CDK_INLINE Vec operator()(Vec y) const {
    return minimum(broadcast(high), maximum(broadcast(low), y));
  }

  float low, high;
};

CDK_INLINE Vec relu6(Vec y) { return minimum(broadcast(6), relu(y)); }

CDK_INLINE Vec activated(Activation activation, Vec y, Vec slope) {
  switch (activation) {
    case Activation::none:
      return y;
    case Activation::relu:
      return relu(y);
    case Activation::relu6:
      return relu6(y);
    case Activation::leaky_relu:
    case Activation::prelu:
      return y > 0 ? y : y * slope;
    case Activation::silu:
      return y * sigmoid(y);
    case Activation::hardswish:
      return y * relu6(y + 3) * (1.0f / 6);
    default:
      return y * Normal(y).below;
  }
}

// The gradient of y, from the gradient of activated(y).
CDK_INLINE Vec behind(Activation activation, Vec grad, Vec y, Vec slope) {
  switch (activation) {
    case Activation::none:
      return grad;
    case Activation::relu:
      return y <= 0 ? Vec{} : grad;
    case Activation::relu6:
      return y <= 0 ? Vec{} : y >= 6 ? Vec{} : grad;
    case Activation::leaky_relu:
    case Activation::prelu:
      return y > 0 ? grad : grad * slope;
    case Activation::silu: {
      const Vec open = sigmoid(y);
      return grad * open * (1 + y * (1 - open));
    }
    case Activation::hardswish:
      return y <= -3 ? Vec{} : y >= 3 ? grad : grad * (y * (1.0f / 3) + 0.5f);
    default: {
      const Normal normal(y);
      return grad * (normal.below + y * normal.density);
    }
  }
}

}  // namespace CDK_ISA
}  // namespace cdk
