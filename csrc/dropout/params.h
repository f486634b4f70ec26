#pragma once

#include "common/runtime.h"

namespace cdk {

// What multiplies a unit of score s, with p = sigmoid(s / T). In the order of Mask in Python.
enum class Mask : int64_t { sign, draw, expectation, none };  // s > 0, u < p, p, 1

// A draw this close to the float32 p is compared with the float64 one, so that back ends whose
// exponentials round differently still give one mask.
constexpr float kCloseDraw = 4e-6f;

// Forward and backward are this same product.
struct GuidedDropout {
  MapShape shape;
  const void* x;        // on a CPU it may be null, which stands for ones
  const float* scores;  // [domain_count, C]
  int64_t domain_count;
  const int64_t* domains;  // one per row, or null for `domain` in every row
  int64_t domain;
  const int64_t* seed;  // for Mask::draw
  Mask mask;
  float temperature;
  bool rescale;  // by C over the expected number of kept units
  void* out;

  template <Isa>
  void run() const;
  void run_on(void* stream) const;
};

}  // namespace cdk
