// The rows form `domains` equal domains of `groups` equal groups each. A "part" is one group of
// one domain: the rows that share a mean and a variance.
#pragma once

#include <array>

#include "common/runtime.h"

namespace cdk {

constexpr int64_t kMaxDomains = 62;

// Each domain's [C] vector, wherever its module keeps it.
using DomainRows = std::array<const float*, kMaxDomains>;

struct DsbnInput {
  MapShape shape;
  int64_t domains, groups;
  int64_t frozen;  // bit d is set where domain d uses its running statistics
  Activation activation;
  const void* x;
  // [5, parts, C]: mean, 1 / sqrt(var + eps), weight times that, bias and the activation's slope.
  // Forward fills it. It fixes the output, whatever becomes of the parameters.
  float* moments;
  // In a group norm each image is a part, and `span` neighbouring channels share their statistics.
  // More than one needs a channels-last map.
  bool is_per_image = false;
  int64_t span = 1;

  int64_t parts() const { return domains * groups; }
  int64_t values_per_channel() const { return shape.rows / parts() * shape.positions; }
  bool is_frozen(int64_t part) const { return frozen >> (part / groups) & 1; }
};

struct DsbnForward {
  DsbnInput in;
  DomainRows weight, bias;
  const float* slopes;    // or null
  const float* gathered;  // [2, C]: the mean and variance of a single part, if they are known
  const void* residual;   // or null
  DomainRows running_mean, running_var;  // null if no domain is frozen
  double eps;
  void* out;
  float *batch_mean, *batch_var;  // [domains, C]
  bool replays;                   // `moments` is given, and only `out` is written

  template <Isa>
  void run() const;
};

struct DsbnBackward {
  DsbnInput in;
  DomainRows weight;
  const void* grad_out;
  // Both are given only after a residual and a ReLU. Without a residual x tells where the ReLU was
  // open, and without a ReLU the residual's gradient is grad_out itself.
  const void* out;
  void* grad_residual;  // may be `out` itself
  void* grad_x;         // may be x itself, if the activation is at most a ReLU6
  float *grad_weight, *grad_bias, *grad_slopes;  // the last for PReLU alone

  template <Isa>
  void run() const;
};

// Moves one running statistic toward the batch's, by the formula of torch's lerp.
struct DsbnTrack {
  int64_t channels;
  float momentum;
  const float* batch;
  float* running;

  template <Isa>
  void run() const;
};

}  // namespace cdk
