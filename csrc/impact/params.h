// Note [Impact scores]
// Zeroing neuron i moves each logit, relative to the label's, by a_c = -g_i (W_ci - W_yi), so the
// loss changes by s_i = log sum_c p_c exp(a_c). Two forms evaluate that safely:
//   |a| <= 2:   s_i = log1p(sum_c p_c expm1(a_c)), which keeps its precision on confident samples;
//   otherwise:  s_i = softplus(LSE(t_c + a_c)) - softplus(LSE(t_c)) over c != y, t_c = z_c - z_y,
//               which never multiplies an underflow by an overflow.
// A neuron at 0 scores exactly 0.
#pragma once

#include "common/runtime.h"

namespace cdk {

struct ImpactScores {
  int64_t samples, width, classes;
  const float* features;  // [N, d]
  const float* weight;    // [M, d]
  const float* bias;      // [M]
  const float* spread;    // [d]: each column's largest weight less its smallest
  const int64_t* labels;
  float* scores;  // [N, d]

  template <Isa>
  void run() const;
};

}  // namespace cdk
