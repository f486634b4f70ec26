#include <torch/csrc/inductor/aoti_torch/generated/c_shim_cpu.h>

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

#ifndef CDK_CUDA

// Note [Small dropout]
// For a small matrix, the steps from Python take longer than the work. So this one op draws the
// seed, fills in the multipliers and applies torch's own product, whose backward keeps them and
// need not draw again. It returns nothing for other arguments, which take the general way.
OptionalTensor drop_if_small(Tensor x, Tensor scores, Tensor domains, int64_t mask,
                             double temperature, bool rescale) {
  constexpr int64_t kMostStored = 1 << 16;
  const auto is = [](const Tensor& t, int64_t rank, ScalarType type) {
    return t.is_cpu() && t.dim() == rank && t.scalar_type() == type;
  };
  if (!is(x, 2, ScalarType::Float) || !is(scores, 2, ScalarType::Float) ||
      !is(domains, 1, ScalarType::Long) || !scores.is_contiguous() || !domains.is_contiguous() ||
      x.numel() > kMostStored || scores.numel() == 0 || x.size(0) != domains.size(0) ||
      x.size(1) != scores.size(1)) {
    return std::nullopt;
  }
  AtenTensorHandle made;
  OptionalTensor seed;
  if (Mask{mask} == Mask::draw) {  // as `draw_seed` does in Python
    int32_t dtype = aoti_torch_dtype_int64();
    TORCH_ERROR_CODE_CHECK(
        aoti_torch_cpu_randint(INT64_MAX, nullptr, 0, &dtype, nullptr, nullptr, 0, nullptr, &made));
    seed = Tensor(made);
  }
  const int64_t strides[] = {x.size(1), 1};
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(2, x.sizes().data(), strides,
                                                  aoti_torch_dtype_float32(),
                                                  aoti_torch_device_type_cpu(), -1, &made));
  const Tensor multipliers(made);
  multiply(std::nullopt, scores, domains, 0, seed, mask, temperature, rescale, multipliers);
  using torch::stable::detail::from, torch::stable::detail::to;
  StableIValue stack[] = {from(x), from(multipliers)};
  TORCH_ERROR_CODE_CHECK(torch_call_dispatcher("aten::mul", "Tensor", stack, TORCH_ABI_VERSION));
  return to<Tensor>(stack[0]);
}

STABLE_TORCH_LIBRARY_IMPL(cdkernels_cpu, CompositeImplicitAutograd, m) {
  m.impl("drop_if_small", TORCH_BOX(&drop_if_small));
}

#endif

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "guided_dropout(Tensor x, Tensor scores, Tensor? domains, int domain, Tensor? seed, "
      "int mask, float temperature, bool rescale, Tensor(a!) out) -> ()");
  if (kOnGpu) return;
  m.def(
      "drop_if_small(Tensor x, Tensor scores, Tensor domains, int mask, float temperature, "
      "bool rescale) -> Tensor?");
}

CDK_KERNELS(m) { m.impl("guided_dropout", TORCH_BOX(&guided_dropout)); }

}  // namespace cdk
