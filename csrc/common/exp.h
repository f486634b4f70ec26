#pragma once

#include "common/simd.h"

namespace cdk {
inline namespace CDK_ISA {

// (e^x - 1) / x by Taylor's series, through the term of e^x of this degree.
template <int kDegree>
CDK_INLINE Vec expm1_over_x(Vec x) {
  double coefficient = 1;
  for (int k = 2; k <= kDegree; ++k) coefficient /= k;
  Vec sum = broadcast(coefficient);
#pragma GCC unroll 16
  for (int k = kDegree; k > 1; --k) sum = sum * x + static_cast<float>(coefficient *= k);
  return sum;
}

// e^x for x <= 0, to 3e-7 + |x| 6e-8 of itself. Below e^-87 it stays there; NaN stays NaN.
CDK_INLINE Vec exp_nonpositive(Vec x) {
  x = maximum(broadcast(-87), x);
  // Adding 1.5 * 2^23 rounds to an integer n and leaves n + 127, a biased exponent, in the low
  // bits.
  constexpr float kRounder = 0x1.8p23f + 127;
  const Vec shifted = x * 1.44269504f + kRounder;
  const Vec rest = x - (shifted - kRounder) * 0.693147181f;
  return (expm1_over_x<6>(rest) * rest + 1) * (Vec)((BitsVec)shifted << 23);
}

}  // namespace CDK_ISA
}  // namespace cdk
