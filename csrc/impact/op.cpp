#include "common/checks.h"
#include "impact/params.h"

namespace cdk {
namespace {

void impact_exact(Tensor features, Tensor weight, Tensor bias, Tensor spread, Tensor labels,
                  Tensor scores) {
  const int64_t n = size_of(features, "features", 2, 0), d = features.size(1);
  const int64_t m = size_of(weight, "weight", 2, 0);
  const int64_t* ids = longs(labels, "labels", {n});
  check_ids("labels", ids, n, m);
  dispatch(ImpactScores{
      .samples = n,
      .width = d,
      .classes = m,
      .features = floats(features, "features", {n, d}),
      .weight = floats(weight, "weight", {m, d}),
      .bias = floats(bias, "bias", {m}),
      .spread = floats(spread, "spread", {d}),
      .labels = ids,
      .scores = floats(scores, "scores", {n, d}),
  });
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "impact_exact(Tensor features, Tensor weight, Tensor bias, Tensor spread, Tensor labels, "
      "Tensor(a!) scores) -> ()");
}

CDK_KERNELS(m) { m.impl("impact_exact", TORCH_BOX(&impact_exact)); }

}  // namespace cdk
