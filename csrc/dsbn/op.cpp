#include "common/checks.h"
#include "dsbn/params.h"

namespace cdk {
namespace {

DsbnInput read_input(const Tensor& x, const Tensor& weight, const Tensor& bias,
                     const Tensor& moments, int64_t frozen, bool relu) {
  const MapShape shape = map_shape(x, "x");
  const int64_t domains = size_of(weight, "weight", 2, 0),
                parts = size_of(moments, "moments", 3, 1);
  STD_TORCH_CHECK(0 < domains && domains < 63, "weight: expected 1 to 62 domains, got ", domains);
  STD_TORCH_CHECK(parts > 0 && parts % domains == 0 && shape.rows % parts == 0, "expected ",
                  shape.rows, " rows to divide into ", parts, " groups over ", domains, " domains");
  return {
      .shape = shape,
      .domains = domains,
      .groups = parts / domains,
      .frozen = frozen,
      .relu = relu,
      .x = map_data(x, "x", shape),
      .weight = floats(weight, "weight", {domains, shape.channels}),
      .bias = floats(bias, "bias", {domains, shape.channels}),
      .moments = floats(moments, "moments", {2, parts, shape.channels}),
  };
}

void dsbn_forward(Tensor x, Tensor weight, Tensor bias, OptionalTensor residual,
                  OptionalTensor running_mean, OptionalTensor running_var, int64_t frozen,
                  double eps, bool relu, Tensor out, Tensor moments, Tensor batch_mean,
                  Tensor batch_var) {
  const DsbnInput in = read_input(x, weight, bias, moments, frozen, relu);
  const Shape table = {in.domains, in.shape.channels};
  STD_TORCH_CHECK(!frozen || (running_mean && running_var),
                  "a frozen domain needs running_mean and running_var");
  dispatch(DsbnForward{
      .in = in,
      .residual = residual ? map_data(*residual, "residual", in.shape) : nullptr,
      .running_mean = frozen ? floats(*running_mean, "running_mean", table) : nullptr,
      .running_var = frozen ? floats(*running_var, "running_var", table) : nullptr,
      .eps = eps,
      .out = output_map(out, "out", in.shape),
      .batch_mean = floats(batch_mean, "batch_mean", table),
      .batch_var = floats(batch_var, "batch_var", table),
  });
}

void dsbn_backward(Tensor grad_out, Tensor x, Tensor weight, Tensor bias, Tensor moments,
                   OptionalTensor out, int64_t frozen, bool relu, Tensor grad_x,
                   OptionalTensor grad_residual, Tensor grad_weight, Tensor grad_bias) {
  const DsbnInput in = read_input(x, weight, bias, moments, frozen, relu);
  const Shape table = {in.domains, in.shape.channels};
  dispatch(DsbnBackward{
      .in = in,
      .grad_out = map_data(grad_out, "grad_out", in.shape),
      .out = out ? map_data(*out, "out", in.shape) : nullptr,
      .grad_residual =
          grad_residual ? output_map(*grad_residual, "grad_residual", in.shape) : nullptr,
      .grad_x = output_map(grad_x, "grad_x", in.shape),
      .grad_weight = floats(grad_weight, "grad_weight", table),
      .grad_bias = floats(grad_bias, "grad_bias", table),
  });
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "dsbn_forward(Tensor x, Tensor weight, Tensor bias, Tensor? residual, Tensor? running_mean, "
      "Tensor? running_var, int frozen, float eps, bool relu, Tensor(a!) out, Tensor(b!) moments, "
      "Tensor(c!) batch_mean, Tensor(d!) batch_var) -> ()");
  m.def(
      "dsbn_backward(Tensor grad_out, Tensor x, Tensor weight, Tensor bias, Tensor moments, "
      "Tensor? out, int frozen, bool relu, Tensor(a!) grad_x, Tensor(b!)? grad_residual, "
      "Tensor(c!) grad_weight, Tensor(d!) grad_bias) -> ()");
}

CDK_KERNELS(m) {
  m.impl("dsbn_forward", TORCH_BOX(&dsbn_forward));
  m.impl("dsbn_backward", TORCH_BOX(&dsbn_backward));
}

}  // namespace cdk
