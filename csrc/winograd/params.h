// 3 x 3 convolutions with a stride and a padding of 1, in float32. Channels are a multiple of 16.
#pragma once

#include "common/runtime.h"

namespace cdk {

// Channels-last maps: [rows, height, width, channels].
struct Planes {
  int64_t rows, height, width;
};

// out = relu(conv(x) + bias + residual). `bias` and `residual` may be null.
struct Convolution {
  Planes planes;
  int64_t inputs, outputs;
  const float* x;
  // [outputs, 3, 3, inputs]. If `adjoint`, it is [inputs, 3, 3, outputs] and is turned by half a
  // circle, which gives the gradient of the input.
  const float* weight;
  bool adjoint;
  const float *bias, *residual;
  bool relu;
  float* out;

  template <Isa>
  void run() const;
};

struct WeightGradient {
  Planes planes;
  int64_t inputs, outputs;
  const float *x, *upstream;
  float* out;  // [outputs, 3, 3, inputs]

  template <Isa>
  void run() const;
};

}  // namespace cdk
