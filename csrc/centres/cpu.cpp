// Clusters are independent, so each goes to one thread, which keeps its row in L1 for all its
// samples.
#include <cmath>
#include <numeric>
#include <span>
#include <vector>

#include "centres/params.h"
#include "common/simd.h"

namespace cdk {
namespace {

float inverse_length(float squared) { return 1 / std::max(std::sqrt(squared), 1e-12f); }

template <class T, class U>
float dot(const T* a, const U* b, int64_t width) {
  Vec sums[2] = {};
  for_each_vector(width, [&](int64_t k, auto lanes) {
    sums[0] = std::exchange(sums[1], sums[0] + load(a + k, lanes) * load(b + k, lanes));
  });
  return sum_lanes(sums[0] + sums[1]);
}

template <class T>
CDK_FLATTEN void move_centre(const MovedCentres& p, std::span<const int64_t> samples) {
  const int64_t width = p.width;
  const float* old = p.centres + p.targets[samples[0]] * width;
  float* const row = p.out + samples[0] * width;
  std::copy_n(old, width, row);
  float scale = 1;  // the row is `scale` times what is stored, so a step writes it only once
  const auto step = [&](const T* x, float to_unit) {
    const float kept = p.momentum * scale, added = (1 - p.momentum) * to_unit;
    for_each_vector(width, [&](int64_t k, auto lanes) {
      store(row + k, load(row + k, lanes) * kept + load(x + k, lanes) * added, lanes);
    });
    scale = inverse_length(dot(row, row, width));
  };

  const T* hardest = nullptr;
  float lowest = kInfinity, hardest_to_unit = 0;
  for (const int64_t sample : samples) {
    const T* x = static_cast<const T*>(p.inputs) + sample * width;
    const float squared = dot(x, x, width), to_unit = inverse_length(squared);
    if (!std::isfinite(squared)) continue;
    if (!p.hard) {
      step(x, to_unit);
    } else if (const float similarity = dot(x, old, width) * to_unit; similarity < lowest) {
      hardest = x, lowest = similarity, hardest_to_unit = to_unit;
    }
  }
  if (hardest) step(hardest, hardest_to_unit);
  for_each_vector(
      width, [&](int64_t k, auto lanes) { store(row + k, load(row + k, lanes) * scale, lanes); });
  for (const int64_t sample : samples.subspan(1)) std::copy_n(row, width, p.out + sample * width);
}

}  // namespace

template <Isa>
void MovedCentres::run() const {
  std::vector<int64_t> order(rows), starts;
  std::iota(order.begin(), order.end(), 0);
  std::stable_sort(order.begin(), order.end(),
                   [&](int64_t a, int64_t b) { return targets[a] < targets[b]; });
  for (int64_t at = 0; at < rows; ++at) {
    if (at == 0 || targets[order[at]] != targets[order[at - 1]]) starts.push_back(at);
  }
  const int64_t clusters = starts.size();
  starts.push_back(rows);
  with_dtype(dtype, [&]<class T>(T) {
    parallel_for(
        clusters, width * rows / std::max<int64_t>(clusters, 1), [&](int64_t begin, int64_t end) {
          for (int64_t c = begin; c < end; ++c) {
            move_centre<T>(*this, {order.data() + starts[c], order.data() + starts[c + 1]});
          }
        });
  });
}

template void MovedCentres::run<kIsa>() const;

}  // namespace cdk
