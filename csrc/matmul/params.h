// out = left right, for dense float32 matrices.
#pragma once

#include "common/runtime.h"

namespace cdk {

struct Matmul {
  int64_t rows, width, depth;
  const float* left;   // [rows, depth]
  const float* right;  // [depth, width], or [width, depth] if `is_transposed`
  bool is_transposed;
  float* out;  // [rows, width]

  template <Isa>
  void run() const;
};

}  // namespace cdk
