// Convolutions of channels-last maps with square filters. The arithmetic is float32.
#pragma once

#include "common/runtime.h"

namespace cdk {

// What each takes, and the form of its filters:
//   direct     one group, float32; see `Packing`
//   grouped    as many outputs as inputs, float32; 3 x 3 in groups of 2, 4 or 8 that fit a vector,
//              or depthwise with an odd side; packed as for direct forward
//   winograd   3 x 3, a stride and a padding of 1, any groups and dtype;
//              [outputs, 3, 3, inputs], or with `taps_last` [outputs, inputs, 3, 3].
//              With one group and in float32, forward also takes the latter packed, which is faster
//              for few tiles.
enum class Algorithm { direct, grouped, winograd };

constexpr int kWidestDepthwise = 11;

// A map as memory holds it: [rows, height, width, channels].
struct Planes {
  int64_t rows, height, width, channels;

  int64_t pixels() const { return rows * height * width; }
};

struct Geometry {
  Planes in, out;
  int64_t kernel, stride, padding;
  Dtype dtype;
  bool taps_last = false, is_packed = false;
  int64_t groups = 1;        // not for direct
  bool skips_zeros = false;  // whether direct may, if a map has enough: Note [Skipping zeros]
  // If not 0, direct forward gets its filters unpacked, and these are the `runs` of their
  // `Packing`.
  int64_t late_runs = 0;
};

// out = activation(sums scale + shift + residual). Any pointer may be null, but a scale has a
// shift.
struct Epilogue {
  const float *scale, *shift, *slopes;
  const void* residual;
  Activation activation;
};

template <Algorithm>
struct Convolution {
  Geometry geometry;
  const void *x, *filters;
  Epilogue epilogue;
  void* out;
  float* moments;  // [2, outputs]: the mean and the biased variance of `out`. Null for winograd.

  template <Isa>
  void run() const;
};

template <Algorithm>
struct InputGradient {
  Geometry geometry;
  const void *upstream, *filters;
  void* out;

  template <Isa>
  void run() const;
};

template <Algorithm>
struct FilterGradient {
  Geometry geometry;
  const void *x, *upstream;
  float* out;  // except for winograd, [outputs, kernel, kernel, inputs]

  template <Isa>
  void run() const;
};

// The padding takes no part. A last window may reach beyond it.
struct MaxPool {
  Geometry geometry;
  const float* x;
  float* out;

  template <Isa>
  void run() const;
};

// Cuts the right side of a product, [depth, columns], into strips: [strips, depth, kStrip], padded
// with zeros. Forward's columns are the outputs, and the input gradient's are the taps and inputs.
constexpr int64_t kStrip = 16;

struct Packing {
  const float* matrix;  // [depth, columns], or if `is_transposed` [columns, depth]
  int64_t depth, columns;
  bool is_transposed;
  float* out;
  // If `is_transposed`, a column may be stored as [depth / runs, runs], and is packed run by run.
  int64_t runs = 1;

  template <Isa>
  void run() const;
};

// out[matrix][column][row] = in[matrix * matrix_stride + row * row_stride + column]
struct Transposition {
  const float* in;
  int64_t matrices, rows, columns, matrix_stride, row_stride;
  float* out;

  template <Isa>
  void run() const;
};

}  // namespace cdk
