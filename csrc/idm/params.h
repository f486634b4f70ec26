// Note [Folded gate]
// No activation separates IDM's three linear layers, and a softmax over two logits depends on
// their difference alone. So the gate is one dot product:
//   d = W3[0] - W3[1],  u = d W2,  v = u W1,
//   lam0 = sigmoid(v . p + 2 u . b1 + d . b2 + b3[0] - b3[1]),  p = pool(source) + pool(target).
// A pair is then pooled, gated and mixed while it is still in cache. With g the gradient of each
// pair's logit, P = sum g p and G = sum g, every weight gradient has rank one:
//   dW1 = u P^T,       db1 = 2 G u,    E = W1 P + 2 G b1,
//   dW2 = d E^T,       db2 = G d,      H = W2 E + G b2,
//   dW3 = [H; -H],     db3 = [G, -G].
#pragma once

#include "common/runtime.h"

namespace cdk {

// With C channels and h = C / 2: [C, 2C], [C], [h, C], [h], [2, h], [2].
struct IdmGate {
  float *w1, *b1, *w2, *b2, *w3, *b3;
};

struct IdmForward {
  MapShape shape;  // of x, which has 2B rows
  const void* x;
  IdmGate gate;
  void* out;      // 3B rows
  float* lam;     // [B, 2]
  float* pooled;  // [2B, 2C], means then maxima
  float* u;       // [C]

  template <Isa>
  void run() const;
};

struct IdmBackward {
  MapShape shape;
  const void *grad_out, *x;
  const float *grad_lam, *lam, *pooled, *u;
  IdmGate gate;
  void* grad_x;  // null when x needs no gradient
  IdmGate grad_gate;

  template <Isa>
  void run() const;
};

}  // namespace cdk
