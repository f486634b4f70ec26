// Side 0 is the farthest candidate with the anchor's label, side 1 the nearest with another.
#pragma once

#include "common/runtime.h"

namespace cdk {

struct MiningForward {
  int64_t anchor_count, candidate_count, width;
  Dtype dtype;  // of the candidates
  const float* anchors;
  const void* candidates;
  const int64_t *labels, *candidate_labels;
  float* distances;   // [N, 2]
  int64_t* rows;      // [N, 2]
  float* directions;  // [N, 2, D]: the gradient of each distance in its anchor

  template <Isa>
  void run() const;
};

struct MiningBackward {
  int64_t anchor_count, candidate_count, width;
  const float *grad_distances, *directions;
  const int64_t* rows;
  float* grad_anchors;
  float* grad_candidates;  // zeros on entry; candidate_count is 0 when it is not wanted

  template <Isa>
  void run() const;
};

}  // namespace cdk
