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
  bool relu;
  const void* x;
  DomainRows weight, bias;
  float* moments;  // [2, parts, C]: mean, then 1 / sqrt(var + eps). Forward fills it.

  int64_t parts() const { return domains * groups; }
  int64_t values_per_channel() const { return shape.rows / parts() * shape.positions; }
  bool is_frozen(int64_t part) const { return frozen >> (part / groups) & 1; }
};

struct DsbnForward {
  DsbnInput in;
  const void* residual;                  // or null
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
  const void* grad_out;
  // Both are given only after a residual and a ReLU. Without a residual x tells where the ReLU was
  // open, and without a ReLU the residual's gradient is grad_out itself.
  const void* out;
  void* grad_residual;
  void* grad_x;
  float *grad_weight, *grad_bias;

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
