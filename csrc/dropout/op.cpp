#include "common/checks.h"
#include "dropout/params.h"

namespace cdk {
namespace {

// Without x, the output is the multipliers themselves.
void multiply(const OptionalTensor& x, const Tensor& scores, const OptionalTensor& domains,
              int64_t domain, const OptionalTensor& seed, int64_t mask, double temperature,
              bool rescale, const Tensor& out) {
  const DeviceScope device(out);
  const MapShape shape = map_shape(x ? *x : out, "x");
  const int64_t count = size_of(scores, "scores", 2, 0);
  STD_TORCH_CHECK(0 <= mask && mask <= 3, "mask: expected 0..3, got ", mask);
  STD_TORCH_CHECK(seed || Mask{mask} != Mask::draw, "a stochastic mask needs a seed");
  const int64_t* ids = domains ? longs(*domains, "domains", {shape.rows}) : nullptr;
  if (!ids) check_ids("domains", &domain, 1, count);
  if (ids && !kOnGpu) check_ids("domains", ids, shape.rows, count);
  device.launch(GuidedDropout{
      .shape = shape,
      .x = x ? map_data(*x, "x", shape) : nullptr,
      .scores = floats(scores, "scores", {count, shape.channels}),
      .domain_count = count,
      .domains = ids,
      .domain = domain,
      .seed = seed ? longs(*seed, "seed", {}) : nullptr,
      .mask = Mask{mask},
      .temperature = static_cast<float>(temperature),
      .rescale = rescale,
      .out = output_map(out, "out", shape),
  });
}

void guided_dropout(Tensor x, Tensor scores, OptionalTensor domains, int64_t domain,
                    OptionalTensor seed, int64_t mask, double temperature, bool rescale,
                    Tensor out) {
  multiply(x, scores, domains, domain, seed, mask, temperature, rescale, out);
}

void dropout_multipliers(Tensor scores, Tensor domains, OptionalTensor seed, int64_t mask,
                         double temperature, bool rescale, Tensor out) {
  STD_TORCH_CHECK(!kOnGpu, "dropout_multipliers has no CUDA kernel");
  multiply(std::nullopt, scores, domains, 0, seed, mask, temperature, rescale, out);
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "guided_dropout(Tensor x, Tensor scores, Tensor? domains, int domain, Tensor? seed, "
      "int mask, float temperature, bool rescale, Tensor(a!) out) -> ()");
  m.def(
      "dropout_multipliers(Tensor scores, Tensor domains, Tensor? seed, int mask, "
      "float temperature, bool rescale, Tensor(a!) out) -> ()");
}

CDK_KERNELS(m) {
  m.impl("guided_dropout", TORCH_BOX(&guided_dropout));
  m.impl("dropout_multipliers", TORCH_BOX(&dropout_multipliers));
}

}  // namespace cdk
