#include <vector>

#include "common/checks.h"
#include "dsbn/params.h"

namespace cdk {
namespace {

using Tensors = std::vector<Tensor>;

DomainRows domain_rows(const Tensor* rows, const char* name, int64_t domains, int64_t channels) {
  DomainRows data{};
  for (int64_t d = 0; d < domains; ++d) data[d] = floats(rows[d], name, {channels});
  return data;
}

DsbnInput read_input(const Tensor& x, const Tensors& affine, const Tensor& moments, int64_t frozen,
                     bool relu) {
  const MapShape shape = map_shape(x, "x");
  const int64_t domains = affine.size() / 2, parts = size_of(moments, "moments", 3, 1);
  STD_TORCH_CHECK(0 < domains && domains <= kMaxDomains && affine.size() % 2 == 0,
                  "expected a weight and a bias for each of 1 to 62 domains, got ", affine.size(),
                  " vectors");
  STD_TORCH_CHECK(parts > 0 && parts % domains == 0 && shape.rows % parts == 0, "expected ",
                  shape.rows, " rows to divide into ", parts, " groups over ", domains, " domains");
  return {
      .shape = shape,
      .domains = domains,
      .groups = parts / domains,
      .frozen = frozen,
      .relu = relu,
      .x = map_data(x, "x", shape),
      .weight = domain_rows(affine.data(), "weight", domains, shape.channels),
      .bias = domain_rows(affine.data() + domains, "bias", domains, shape.channels),
      .moments = floats(moments, "moments", {2, parts, shape.channels}),
  };
}

void dsbn_forward(Tensor x, Tensors affine, OptionalTensor residual, Tensors running,
                  int64_t frozen, double eps, bool relu, Tensor out, Tensor moments,
                  Tensor statistics) {
  const DsbnInput in = read_input(x, affine, moments, frozen, relu);
  const int64_t channels = in.shape.channels, tracked = frozen ? in.domains : 0;
  STD_TORCH_CHECK(!frozen || running.size() == affine.size(),
                  "a frozen domain needs every domain's running mean, then every variance");
  float* const batch = floats(statistics, "statistics", {2 * in.domains, channels});
  dispatch(DsbnForward{
      .in = in,
      .residual = residual ? map_data(*residual, "residual", in.shape) : nullptr,
      .running_mean = domain_rows(running.data(), "running_mean", tracked, channels),
      .running_var = domain_rows(running.data() + tracked, "running_var", tracked, channels),
      .eps = eps,
      .out = output_map(out, "out", in.shape),
      .batch_mean = batch,
      .batch_var = batch + in.domains * channels,
      .replays = false,
  });
}

// Changes no buffer unless every tensor is right.
void dsbn_forward_and_track(Tensor x, Tensors affine, OptionalTensor residual, Tensors running,
                            Tensors counts, double momentum, double eps, bool relu, Tensor out,
                            Tensor moments) {
  DsbnForward forward{};
  const DsbnInput& in = forward.in = read_input(x, affine, moments, 0, relu);
  const int64_t channels = in.shape.channels;
  STD_TORCH_CHECK(running.size() == affine.size() && 2 * counts.size() == affine.size(),
                  "expected a running mean, a running variance and a count for each domain");
  std::vector<float*> targets;
  std::vector<int64_t*> counters;
  for (const Tensor& row : running) targets.push_back(floats(row, "running", {channels}));
  for (const Tensor& count : counts) counters.push_back(longs(count, "counts", {}));

  std::vector<float> batch(2 * in.domains * channels);
  forward.residual = residual ? map_data(*residual, "residual", in.shape) : nullptr;
  forward.eps = eps;
  forward.out = output_map(out, "out", in.shape);
  forward.batch_mean = batch.data();
  forward.batch_var = batch.data() + in.domains * channels;
  dispatch(forward);

  for (int64_t row = 0; row < 2 * in.domains; ++row) {
    dispatch(DsbnTrack{channels, static_cast<float>(momentum), batch.data() + row * channels,
                       targets[row]});
  }
  for (int64_t* counter : counters) *counter = static_cast<uint64_t>(*counter) + 1;
}

// Runs forward's own loop, so the bits are forward's.
void dsbn_replay(Tensor x, Tensors affine, Tensor moments, OptionalTensor residual, bool relu,
                 Tensor out) {
  DsbnForward replay{};
  replay.in = read_input(x, affine, moments, 0, relu);
  replay.residual = residual ? map_data(*residual, "residual", replay.in.shape) : nullptr;
  replay.out = output_map(out, "out", replay.in.shape);
  replay.replays = true;
  dispatch(replay);
}

void dsbn_backward(Tensor grad_out, Tensor x, Tensors affine, Tensor moments, OptionalTensor out,
                   int64_t frozen, bool relu, Tensor grad_x, OptionalTensor grad_residual,
                   Tensor grad_affine) {
  const DsbnInput in = read_input(x, affine, moments, frozen, relu);
  STD_TORCH_CHECK(out.has_value() == grad_residual.has_value() && (relu || !out),
                  "expected out and grad_residual together, and only after a ReLU");
  float* const grads = floats(grad_affine, "grad_affine", {2 * in.domains, in.shape.channels});
  dispatch(DsbnBackward{
      .in = in,
      .grad_out = map_data(grad_out, "grad_out", in.shape),
      .out = out ? map_data(*out, "out", in.shape) : nullptr,
      .grad_residual =
          grad_residual ? output_map(*grad_residual, "grad_residual", in.shape) : nullptr,
      .grad_x = output_map(grad_x, "grad_x", in.shape),
      .grad_weight = grads,
      .grad_bias = grads + in.domains * in.shape.channels,
  });
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "dsbn_forward(Tensor x, Tensor[] affine, Tensor? residual, Tensor[] running, int frozen, "
      "float eps, bool relu, Tensor(a!) out, Tensor(b!) moments, Tensor(c!) statistics) -> ()");
  m.def(
      "dsbn_forward_and_track(Tensor x, Tensor[] affine, Tensor? residual, Tensor(a!)[] running, "
      "Tensor(b!)[] counts, float momentum, float eps, bool relu, Tensor(c!) out, "
      "Tensor(d!) moments) -> ()");
  m.def(
      "dsbn_replay(Tensor x, Tensor[] affine, Tensor moments, Tensor? residual, bool relu, "
      "Tensor(a!) out) -> ()");
  m.def(
      "dsbn_backward(Tensor grad_out, Tensor x, Tensor[] affine, Tensor moments, Tensor? out, "
      "int frozen, bool relu, Tensor(a!) grad_x, Tensor(b!)? grad_residual, "
      "Tensor(c!) grad_affine) -> ()");
}

CDK_KERNELS(m) {
  m.impl("dsbn_forward", TORCH_BOX(&dsbn_forward));
  m.impl("dsbn_forward_and_track", TORCH_BOX(&dsbn_forward_and_track));
  m.impl("dsbn_replay", TORCH_BOX(&dsbn_replay));
  m.impl("dsbn_backward", TORCH_BOX(&dsbn_backward));
}

}  // namespace cdk
