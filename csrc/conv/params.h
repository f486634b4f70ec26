// 3 x 3 convolutions with a stride and a padding of 1. Channels are a multiple of 16. The inputs
// share one dtype, and the arithmetic is float32.
#pragma once

#include "common/runtime.h"

namespace cdk {

// Channels-last maps: [rows, height, width, channels].
struct Planes {
  int64_t rows, height, width;
  Dtype dtype;
};

// out = relu(conv(x) + bias + residual). `bias` and `residual` may be null.
struct Convolution {
  Planes planes;
  int64_t inputs, outputs;
  const void* x;
  // [outputs, 3, 3, inputs]. If `adjoint`, it is [inputs, 3, 3, outputs] and is turned by half a
  // circle, which gives the gradient of the input.
  const void* weight;
  bool adjoint;
  const void *bias, *residual;
  bool relu;
  void* out;

  template <Isa>
  void run() const;
};

struct WeightGradient {
  Planes planes;
  int64_t inputs, outputs;
  const void *x, *upstream;
  float* out;  // [outputs, 3, 3, inputs]

  template <Isa>
  void run() const;
};

}  // namespace cdk
