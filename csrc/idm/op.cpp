#include <vector>

#include "common/checks.h"
#include "idm/params.h"

namespace cdk {
namespace {

using Tensors = std::vector<Tensor>;

MapShape pair_shape(const Tensor& x) {
  const MapShape shape = map_shape(x, "x");
  STD_TORCH_CHECK(shape.rows % 2 == 0 && shape.row_size() > 0,
                  "x: expected an even number of non-empty rows, got shape ", describe(x.sizes()));
  return shape;
}

MapShape with_mixed_rows(MapShape shape) {
  shape.rows += shape.rows / 2;
  return shape;
}

IdmGate gate_data(const Tensors& t, int64_t c) {
  STD_TORCH_CHECK(t.size() == 6, "gate: expected three weights and biases, got ", t.size());
  return {floats(t[0], "w1", {c, 2 * c}), floats(t[1], "b1", {c}),
          floats(t[2], "w2", {c / 2, c}), floats(t[3], "b2", {c / 2}),
          floats(t[4], "w3", {2, c / 2}), floats(t[5], "b3", {2})};
}

void idm_forward(Tensor x, Tensors gate, Tensor out, Tensor lam, Tensor pooled, Tensor u) {
  const MapShape shape = pair_shape(x);
  const int64_t c = shape.channels;
  dispatch(IdmForward{
      .shape = shape,
      .x = map_data(x, "x", shape),
      .gate = gate_data(gate, c),
      .out = output_map(out, "out", with_mixed_rows(shape)),
      .lam = floats(lam, "lam", {shape.rows / 2, 2}),
      .pooled = floats(pooled, "pooled", {shape.rows, 2 * c}),
      .u = floats(u, "u", {c}),
  });
}

void idm_backward(Tensor grad_out, Tensor grad_lam, Tensor x, Tensors gate, Tensor lam,
                  Tensor pooled, Tensor u, OptionalTensor grad_x, Tensors grad_gate) {
  const MapShape shape = pair_shape(x);
  const int64_t c = shape.channels;
  dispatch(IdmBackward{
      .shape = shape,
      .grad_out = map_data(grad_out, "grad_out", with_mixed_rows(shape)),
      .x = map_data(x, "x", shape),
      .grad_lam = floats(grad_lam, "grad_lam", {shape.rows / 2, 2}),
      .lam = floats(lam, "lam", {shape.rows / 2, 2}),
      .pooled = floats(pooled, "pooled", {shape.rows, 2 * c}),
      .u = floats(u, "u", {c}),
      .gate = gate_data(gate, c),
      .grad_x = grad_x ? output_map(*grad_x, "grad_x", shape) : nullptr,
      .grad_gate = gate_data(grad_gate, c),
  });
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "idm_forward(Tensor x, Tensor[] gate, Tensor(a!) out, Tensor(b!) lam, Tensor(c!) pooled, "
      "Tensor(d!) u) -> ()");
  m.def(
      "idm_backward(Tensor grad_out, Tensor grad_lam, Tensor x, Tensor[] gate, Tensor lam, "
      "Tensor pooled, Tensor u, Tensor(a!)? grad_x, Tensor(b!)[] grad_gate) -> ()");
}

CDK_KERNELS(m) {
  m.impl("idm_forward", TORCH_BOX(&idm_forward));
  m.impl("idm_backward", TORCH_BOX(&idm_backward));
}

}  // namespace cdk
