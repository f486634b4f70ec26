#include "arrays/pool.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <future>
#include <utility>

#include "arrays/params.h"

namespace cdk {
namespace {

thread_local const PoolScope* scope = nullptr;

}  // namespace

PoolScope::PoolScope(int64_t threads, Heartbeat heartbeat)
    : threads(threads), heartbeat(std::move(heartbeat)), outer_(std::exchange(scope, this)) {}

PoolScope::~PoolScope() { scope = outer_; }

int64_t thread_count() { return scope ? scope->threads : 1; }

void report_progress(double fraction) {
  if (scope) scope->heartbeat(fraction);
}

// Threads claim small chunks in turn, since rows differ widely in cost.
void run_on_pool(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                 void* context) {
  const int64_t chunk = std::max(grain, count / (32 * thread_count()));
  std::atomic<int64_t> next = 0;
  const auto work = [&] {
    try {
      for (int64_t begin; (begin = next.fetch_add(chunk)) < count;) {
        body(begin, std::min(begin + chunk, count), context);
        report_progress(NAN);
      }
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> helpers;  // their destructors wait, also when work() throws
  for (int64_t i = 1; i < std::min(thread_count(), ceil_div(count, chunk)); ++i) {
    helpers.push_back(std::async(std::launch::async, work));
  }
  work();
  for (auto& helper : helpers) helper.get();
}

}  // namespace cdk
