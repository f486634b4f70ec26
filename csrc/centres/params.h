#pragma once

#include "common/runtime.h"

namespace cdk {

// For each sample, the row of its cluster after the whole batch has moved it. See the reference.
struct MovedCentres {
  int64_t rows, width;
  Dtype dtype;
  const void* inputs;      // [rows, width]
  const int64_t* targets;  // [rows], each a row of `centres`
  const float* centres;
  float momentum;
  bool hard;
  float* out;  // [rows, width]

  template <Isa>
  void run() const;
};

}  // namespace cdk
