#include "common/checks.h"
#include "matmul/params.h"

namespace cdk {
namespace {

void wide_matmul(Tensor left, Tensor right, bool is_transposed, Tensor out) {
  const int64_t rows = size_of(left, "left", 2, 0), depth = left.size(1);
  const int64_t width = size_of(out, "out", 2, 1);
  STD_TORCH_CHECK(depth > 0, "left: expected at least one column");
  dispatch(Matmul{
      .rows = rows,
      .width = width,
      .depth = depth,
      .left = floats(left, "left", {rows, depth}),
      .right = is_transposed ? floats(right, "right", {width, depth})
                             : floats(right, "right", {depth, width}),
      .is_transposed = is_transposed,
      .out = floats(out, "out", {rows, width}),
  });
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def("wide_matmul(Tensor left, Tensor right, bool is_transposed, Tensor(a!) out) -> ()");
}

CDK_KERNELS(m) { m.impl("wide_matmul", TORCH_BOX(&wide_matmul)); }

}  // namespace cdk
