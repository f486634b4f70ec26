#include "common/checks.h"
#include "conv/params.h"

namespace cdk {
namespace {

// Every tensor comes as memory holds it, with the channels last.
Planes planes_of(const Tensor& x) {
  const Planes planes{size_of(x, "x", 4, 0), x.size(1), x.size(2), dtype_of(x, "x")};
  STD_TORCH_CHECK(x.numel() > 0, "x: expected at least one value");
  return planes;
}

int64_t channels_of(const Tensor& t, const char* name) {
  const int64_t channels = size_of(t, name, 4, 3);
  STD_TORCH_CHECK(channels > 0 && channels % 16 == 0, name,
                  ": expected a multiple of 16 channels, got ", channels);
  return channels;
}

void* map_of(const Tensor& t, const char* name, const Planes& planes, int64_t channels) {
  return dense(t, name, {planes.rows, planes.height, planes.width, channels},
               scalar_type(planes.dtype));
}

void winograd_convolve(Tensor x, Tensor weight, bool adjoint, OptionalTensor bias,
                       OptionalTensor residual, bool relu, Tensor out) {
  const Planes planes = planes_of(x);
  const int64_t inputs = channels_of(x, "x"), outputs = channels_of(out, "out");
  const ScalarType type = x.scalar_type();
  const Convolution task{
      .planes = planes,
      .inputs = inputs,
      .outputs = outputs,
      .x = map_of(x, "x", planes, inputs),
      .weight = adjoint ? dense(weight, "weight", {inputs, 3, 3, outputs}, type)
                        : dense(weight, "weight", {outputs, 3, 3, inputs}, type),
      .adjoint = adjoint,
      .bias = bias ? dense(*bias, "bias", {outputs}, type) : nullptr,
      .residual = residual ? map_of(*residual, "residual", planes, outputs) : nullptr,
      .relu = relu,
      .out = map_of(out, "out", planes, outputs),
  };
  prefer_huge_pages(task.out, out.numel() * out.element_size());
  dispatch(task);
}

void winograd_weight_gradient(Tensor x, Tensor upstream, Tensor out) {
  const Planes planes = planes_of(x);
  const int64_t inputs = channels_of(x, "x"), outputs = channels_of(upstream, "upstream");
  const WeightGradient task{
      .planes = planes,
      .inputs = inputs,
      .outputs = outputs,
      .x = map_of(x, "x", planes, inputs),
      .upstream = map_of(upstream, "upstream", planes, outputs),
      .out = floats(out, "out", {outputs, 3, 3, inputs}),
  };
  prefer_huge_pages(task.out, out.numel() * sizeof(float));
  dispatch(task);
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "winograd_convolve(Tensor x, Tensor weight, bool adjoint, Tensor? bias, Tensor? residual, "
      "bool relu, Tensor(a!) out) -> ()");
  m.def("winograd_weight_gradient(Tensor x, Tensor upstream, Tensor(a!) out) -> ()");
}

CDK_KERNELS(m) {
  m.impl("winograd_convolve", TORCH_BOX(&winograd_convolve));
  m.impl("winograd_weight_gradient", TORCH_BOX(&winograd_weight_gradient));
}

}  // namespace cdk
