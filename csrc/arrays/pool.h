// The array routines' threads. They have no torch to borrow a pool from.
#pragma once

#include <cstdint>
#include <functional>

namespace cdk {

// Called on the calling thread between pieces of work, with the fraction done or NaN. What it
// throws stops the routine.
using Heartbeat = std::function<void(double)>;

// Sets, for its lifetime, how the routines called from this thread run.
class PoolScope {
 public:
  PoolScope(int64_t threads, Heartbeat heartbeat);
  PoolScope(const PoolScope&) = delete;
  ~PoolScope();

  const int64_t threads;
  const Heartbeat heartbeat;

 private:
  const PoolScope* outer_;
};

}  // namespace cdk
