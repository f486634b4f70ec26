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

DsbnInput read_input(const Tensor& x, int64_t domains, const Tensor& moments, int64_t frozen,
                     int64_t activation) {
  const MapShape shape = map_shape(x, "x");
  const int64_t parts = size_of(moments, "moments", 3, 1);
  STD_TORCH_CHECK(0 < domains && domains <= kMaxDomains, "expected 1 to 62 domains, got ", domains);
  STD_TORCH_CHECK(parts > 0 && parts % domains == 0 && shape.rows % parts == 0, "expected ",
                  shape.rows, " rows to divide into ", parts, " groups over ", domains, " domains");
  return {
      .shape = shape,
      .domains = domains,
      .groups = parts / domains,
      .frozen = frozen,
      .activation = activation_of(activation),
      .x = map_data(x, "x", shape),
      .moments = floats(moments, "moments", {5, parts, shape.channels}),
  };
}

DsbnForward read_maps(const DsbnInput& in, const OptionalTensor& residual, const Tensor& out) {
  DsbnForward forward{};
  forward.in = in;
  forward.residual = residual ? map_data(*residual, "residual", in.shape) : nullptr;
  forward.out = output_map(out, "out", in.shape);
  return forward;
}

void read_affine(const Tensors& affine, DsbnForward& forward) {
  const int64_t domains = forward.in.domains, channels = forward.in.shape.channels;
  const bool is_sloped = has_slopes(forward.in.activation);
  STD_TORCH_CHECK(affine.size() % 2 == is_sloped, "expected a weight and a bias for each domain, ",
                  is_sloped ? "and slopes" : "and no slopes", ", got ", affine.size(), " vectors");
  forward.weight = domain_rows(affine.data(), "weight", domains, channels);
  forward.bias = domain_rows(affine.data() + domains, "bias", domains, channels);
  forward.slopes = is_sloped ? floats(affine.back(), "slopes", {channels}) : nullptr;
}

void dsbn_forward(Tensor x, Tensors affine, OptionalTensor residual, Tensors running,
                  int64_t frozen, double eps, int64_t activation, Tensor out, Tensor moments,
                  Tensor statistics) {
  const DsbnInput in = read_input(x, affine.size() / 2, moments, frozen, activation);
  const int64_t channels = in.shape.channels, tracked = frozen ? in.domains : 0;
  STD_TORCH_CHECK(!frozen || std::ssize(running) == 2 * in.domains,
                  "a frozen domain needs every domain's running mean, then every variance");
  DsbnForward forward = read_maps(in, residual, out);
  read_affine(affine, forward);
  forward.running_mean = domain_rows(running.data(), "running_mean", tracked, channels);
  forward.running_var = domain_rows(running.data() + tracked, "running_var", tracked, channels);
  forward.eps = eps;
  forward.batch_mean = floats(statistics, "statistics", {2 * in.domains, channels});
  forward.batch_var = forward.batch_mean + in.domains * channels;
  dispatch(forward);
}

// Changes no buffer unless every tensor is right.
void dsbn_forward_and_track(Tensor x, Tensors affine, OptionalTensor residual, Tensors running,
                            Tensors counts, OptionalTensor gathered, double momentum, double eps,
                            int64_t activation, Tensor out, Tensor moments) {
  const DsbnInput in = read_input(x, affine.size() / 2, moments, 0, activation);
  const int64_t channels = in.shape.channels;
  STD_TORCH_CHECK(std::ssize(running) == 2 * in.domains && std::ssize(counts) == in.domains,
                  "expected a running mean, a running variance and a count for each domain");
  STD_TORCH_CHECK(!gathered || in.parts() == 1, "gathered: expected only for a single group");
  DsbnForward forward = read_maps(in, residual, out);
  read_affine(affine, forward);
  forward.gathered = gathered ? floats(*gathered, "gathered", {2, channels}) : nullptr;
  std::vector<float*> targets;
  std::vector<int64_t*> counters;
  for (const Tensor& row : running) targets.push_back(floats(row, "running", {channels}));
  for (const Tensor& count : counts) counters.push_back(longs(count, "counts", {}));

  std::vector<float> batch(2 * in.domains * channels);
  forward.eps = eps;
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
void dsbn_replay(Tensor x, Tensor moments, OptionalTensor residual, int64_t activation,
                 Tensor out) {
  DsbnForward replay = read_maps(read_input(x, 1, moments, 0, activation), residual, out);
  replay.replays = true;
  dispatch(replay);
}

void dsbn_backward(Tensor grad_out, Tensor x, Tensors weights, Tensor moments, OptionalTensor out,
                   int64_t frozen, int64_t activation, Tensor grad_x, OptionalTensor grad_residual,
                   Tensor grad_affine) {
  const DsbnInput in = read_input(x, weights.size(), moments, frozen, activation);
  STD_TORCH_CHECK(
      out.has_value() == grad_residual.has_value() && (in.activation == Activation::relu || !out),
      "expected out and grad_residual together, and only after a ReLU");
  const bool learns_slopes = in.activation == Activation::prelu;
  float* const grads =
      floats(grad_affine, "grad_affine", {2 * in.domains + learns_slopes, in.shape.channels});
  dispatch(DsbnBackward{
      .in = in,
      .weight = domain_rows(weights.data(), "weight", in.domains, in.shape.channels),
      .grad_out = map_data(grad_out, "grad_out", in.shape),
      .out = out ? map_data(*out, "out", in.shape) : nullptr,
      .grad_residual =
          grad_residual ? output_map(*grad_residual, "grad_residual", in.shape) : nullptr,
      .grad_x = output_map(grad_x, "grad_x", in.shape),
      .grad_weight = grads,
      .grad_bias = grads + in.domains * in.shape.channels,
      .grad_slopes = learns_slopes ? grads + 2 * in.domains * in.shape.channels : nullptr,
  });
}

// A group norm has a part for each image.
DsbnInput read_images(const Tensor& x, const Tensor& moments, int64_t groups) {
  DsbnInput in = read_input(x, 1, moments, 0, 0);
  STD_TORCH_CHECK(in.parts() == in.shape.rows, "moments: expected a part for each image");
  STD_TORCH_CHECK(groups > 0 && in.shape.channels > 0 && in.shape.channels % groups == 0,
                  "groups: expected a divisor of ", in.shape.channels, ", got ", groups);
  in.is_per_image = true;
  in.span = in.shape.channels / groups;
  STD_TORCH_CHECK(in.shape.channels_last || in.span == 1, "x: expected a channels-last tensor");
  return in;
}

void group_norm_forward(Tensor x, Tensor weight, Tensor bias, int64_t groups, double eps,
                        Tensor out, Tensor moments) {
  DsbnForward forward = read_maps(read_images(x, moments, groups), std::nullopt, out);
  read_affine({weight, bias}, forward);
  std::vector<float> unused(forward.in.shape.channels);
  forward.eps = eps;
  forward.batch_mean = forward.batch_var = unused.data();
  dispatch(forward);
}

void group_norm_backward(Tensor grad_out, Tensor x, Tensor weight, Tensor moments, int64_t groups,
                         Tensor grad_x, Tensor grad_affine) {
  DsbnBackward backward{read_images(x, moments, groups)};
  const MapShape& shape = backward.in.shape;
  backward.weight = domain_rows(&weight, "weight", 1, shape.channels);
  backward.grad_out = map_data(grad_out, "grad_out", shape);
  backward.grad_x = output_map(grad_x, "grad_x", shape);
  backward.grad_weight = floats(grad_affine, "grad_affine", {2, shape.channels});
  backward.grad_bias = backward.grad_weight + shape.channels;
  dispatch(backward);
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "dsbn_forward(Tensor x, Tensor[] affine, Tensor? residual, Tensor[] running, int frozen, "
      "float eps, int activation, Tensor(a!) out, Tensor(b!) moments, Tensor(c!) statistics) -> "
      "()");
  m.def(
      "dsbn_forward_and_track(Tensor x, Tensor[] affine, Tensor? residual, Tensor(a!)[] running, "
      "Tensor(b!)[] counts, Tensor? gathered, float momentum, float eps, int activation, "
      "Tensor(c!) out, "
      "Tensor(d!) moments) -> ()");
  m.def(
      "dsbn_replay(Tensor x, Tensor moments, Tensor? residual, int activation, "
      "Tensor(a!) out) -> ()");
  m.def(
      "dsbn_backward(Tensor grad_out, Tensor x, Tensor[] weights, Tensor moments, Tensor? out, "
      "int frozen, int activation, Tensor(a!) grad_x, Tensor(b!)? grad_residual, "
      "Tensor(c!) grad_affine) -> ()");
  m.def(
      "group_norm_forward(Tensor x, Tensor weight, Tensor bias, int groups, float eps, "
      "Tensor(a!) out, Tensor(b!) moments) -> ()");
  m.def(
      "group_norm_backward(Tensor grad_out, Tensor x, Tensor weight, Tensor moments, int groups, "
      "Tensor(a!) grad_x, Tensor(b!) grad_affine) -> ()");
}

CDK_KERNELS(m) {
  m.impl("dsbn_forward", TORCH_BOX(&dsbn_forward));
  m.impl("dsbn_forward_and_track", TORCH_BOX(&dsbn_forward_and_track));
  m.impl("dsbn_replay", TORCH_BOX(&dsbn_replay));
  m.impl("dsbn_backward", TORCH_BOX(&dsbn_backward));
  m.impl("group_norm_forward", TORCH_BOX(&group_norm_forward));
  m.impl("group_norm_backward", TORCH_BOX(&group_norm_backward));
}

}  // namespace cdk
