#include "common/checks.h"
#include "dropout/params.h"

namespace cdk {
namespace {

void guided_dropout(Tensor x, Tensor scores, OptionalTensor domains, int64_t domain,
                    OptionalTensor seed, int64_t mask, double temperature, bool rescale,
                    Tensor out) {
  const DeviceScope device(x);
  const MapShape shape = map_shape(x, "x");
  const int64_t count = size_of(scores, "scores", 2, 0);
  STD_TORCH_CHECK(0 <= mask && mask <= 3, "mask: expected 0..3, got ", mask);
  STD_TORCH_CHECK(seed || Mask{mask} != Mask::draw, "a stochastic mask needs a seed");
  const int64_t* ids = domains ? longs(*domains, "domains", {shape.rows}) : nullptr;
  if (!ids) check_ids("domains", &domain, 1, count);
  if (ids && !kOnGpu) check_ids("domains", ids, shape.rows, count);
  device.launch(GuidedDropout{
      .shape = shape,
      .x = map_data(x, "x", shape),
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

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "guided_dropout(Tensor x, Tensor scores, Tensor? domains, int domain, Tensor? seed, "
      "int mask, float temperature, bool rescale, Tensor(a!) out) -> ()");
}

CDK_KERNELS(m) { m.impl("guided_dropout", TORCH_BOX(&guided_dropout)); }

}  // namespace cdk
