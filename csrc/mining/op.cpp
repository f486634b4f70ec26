#include "common/checks.h"
#include "mining/params.h"

namespace cdk {
namespace {

void mining_forward(Tensor anchors, Tensor labels, Tensor candidates, Tensor candidate_labels,
                    Tensor distances, Tensor rows, Tensor directions) {
  const int64_t n = size_of(anchors, "anchors", 2, 0), d = anchors.size(1);
  const int64_t m = size_of(candidates, "candidates", 2, 0);
  const Dtype dtype = dtype_of(candidates, "candidates");
  dispatch(MiningForward{
      .anchor_count = n,
      .candidate_count = m,
      .width = d,
      .dtype = dtype,
      .anchors = floats(anchors, "anchors", {n, d}),
      .candidates = dense(candidates, "candidates", {m, d}, scalar_type(dtype)),
      .labels = longs(labels, "labels", {n}),
      .candidate_labels = longs(candidate_labels, "candidate_labels", {m}),
      .distances = floats(distances, "distances", {n, 2}),
      .rows = longs(rows, "rows", {n, 2}),
      .directions = floats(directions, "directions", {n, 2, d}),
  });
}

void mining_backward(Tensor grad_distances, Tensor rows, Tensor directions, Tensor grad_anchors,
                     Tensor grad_candidates) {
  const int64_t n = size_of(directions, "directions", 3, 0), d = directions.size(2);
  const int64_t m = size_of(grad_candidates, "grad_candidates", 2, 0);
  dispatch(MiningBackward{
      .anchor_count = n,
      .candidate_count = m,
      .width = d,
      .grad_distances = floats(grad_distances, "grad_distances", {n, 2}),
      .directions = floats(directions, "directions", {n, 2, d}),
      .rows = longs(rows, "rows", {n, 2}),
      .grad_anchors = floats(grad_anchors, "grad_anchors", {n, d}),
      .grad_candidates = floats(grad_candidates, "grad_candidates", {m, d}),
  });
}

// A few hundred numbers, so one plain loop serves every instruction set.
void mining_hinge(Tensor distances, double margin, Tensor loss, Tensor slopes) {
  const int64_t count = size_of(distances, "distances", 2, 0);
  const float* pairs = floats(distances, "distances", {count, 2});
  float *slope = floats(slopes, "slopes", {count, 2}), *mean = floats(loss, "loss", {});
  double total = 0;
  for (int64_t i = 0; i < count; ++i) {
    const float gap = pairs[2 * i] - pairs[2 * i + 1] + static_cast<float>(margin);
    total += gap <= 0 ? 0 : gap;
    slope[2 * i] = gap <= 0 ? 0 : 1.0f / count;
    slope[2 * i + 1] = -slope[2 * i];
  }
  *mean = total / count;
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def("mining_hinge(Tensor distances, float margin, Tensor(a!) loss, Tensor(b!) slopes) -> ()");
  m.def(
      "mining_forward(Tensor anchors, Tensor labels, Tensor candidates, Tensor candidate_labels, "
      "Tensor(a!) distances, Tensor(b!) rows, Tensor(c!) directions) -> ()");
  m.def(
      "mining_backward(Tensor grad_distances, Tensor rows, Tensor directions, "
      "Tensor(a!) grad_anchors, Tensor(b!) grad_candidates) -> ()");
}

CDK_KERNELS(m) {
  m.impl("mining_hinge", TORCH_BOX(&mining_hinge));
  m.impl("mining_forward", TORCH_BOX(&mining_forward));
  m.impl("mining_backward", TORCH_BOX(&mining_backward));
}

}  // namespace cdk
