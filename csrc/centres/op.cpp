#include "centres/params.h"
#include "common/checks.h"

namespace cdk {
namespace {

void centres_update(Tensor inputs, Tensor targets, Tensor centres, double momentum, bool hard,
                    Tensor out) {
  const int64_t rows = size_of(inputs, "inputs", 2, 0), width = inputs.size(1);
  const int64_t clusters = size_of(centres, "centres", 2, 0);
  const Dtype dtype = dtype_of(inputs, "inputs");
  const MovedCentres task{
      .rows = rows,
      .width = width,
      .dtype = dtype,
      .inputs = dense(inputs, "inputs", {rows, width}, scalar_type(dtype)),
      .targets = longs(targets, "targets", {rows}),
      .centres = floats(centres, "centres", {clusters, width}),
      .momentum = static_cast<float>(momentum),
      .hard = hard,
      .out = floats(out, "out", {rows, width}),
  };
  check_ids("targets", task.targets, rows, clusters);
  dispatch(task);
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "centres_update(Tensor inputs, Tensor targets, Tensor centres, float momentum, bool hard, "
      "Tensor(a!) out) -> ()");
}

CDK_KERNELS(m) { m.impl("centres_update", TORCH_BOX(&centres_update)); }

}  // namespace cdk
