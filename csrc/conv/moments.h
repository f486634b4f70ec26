// A norm's statistics, gathered from a convolution's output while that is in cache.
#pragma once

#include <vector>

#include "conv/epilogue.h"

namespace cdk {
inline namespace CDK_ISA {

// Each channel's count, mean and sum of squared deviations, over the pixels that one thread wrote.
class Moments {
 public:
  explicit Moments(int64_t channels)
      : channels_(channels), values_(channels ? 3 * channels + 2 * kMargin : 0) {}

  // For one block of pixels. The rows of a wide map share their cache sets, so each line is read
  // whole, and only once.
  CDK_LOOP void add(const float* map, Range pixels, Range channels) {
    const int64_t whole = channels.count / kLanes;
    for_each_block<kStrip / kLanes>(whole, [&](int64_t vector, auto block) {
      add_vectors<block>(map, pixels, channels.first + vector * kLanes, AllLanes{});
    });
    if (const int ragged = channels.count % kLanes)
      add_vectors<1>(map, pixels, channels.first + whole * kLanes, ragged);
  }

  // Writes the mean and the variance over all threads' pixels.
  static void finish(std::vector<Moments>& all, float* out) {
    Moments& sum = all[0];
    const int64_t channels = sum.channels_;
    for (int64_t c = 0; c < channels; ++c) {
      for (size_t other = 1; other < all.size(); ++other) {
        const double before = sum.count_of(c), count = all[other].count_of(c);
        if (count == 0) continue;
        sum.merge(c, all[other].mean_of(c), all[other].squares_of(c), before,
                  count / (before + count));
        sum.count_of(c) += count;
      }
      out[c] = sum.mean_of(c);
      out[channels + c] = sum.squares_of(c) / sum.count_of(c);
    }
  }

 private:
  // The pixels are summed about the first, so a large mean does not cancel.
  template <int kVectors>
  CDK_INLINE void add_vectors(const float* map, Range pixels, int64_t c, auto lanes) {
    const float* const corner = map + pixels.first * channels_ + c;
    Vec pivot[kVectors], sums[kVectors][2] = {}, squares[kVectors][2] = {};
    for (int v = 0; v < kVectors; ++v) {
      const Vec first = load(corner + v * kLanes, lanes);
      pivot[v] = first - first == 0 ? first : Vec{};
    }
    for_each_block<2>(pixels.count, [&](int64_t pixel, auto block) {
      for (int r = 0; r < block; ++r) {
        for (int v = 0; v < kVectors; ++v) {
          const Vec deviation =
              load(corner + (pixel + r) * channels_ + v * kLanes, lanes) - pivot[v];
          sums[v][r] += deviation;
          squares[v][r] += deviation * deviation;
        }
      }
    });
    float pivots[kStrip], totals[kStrip], powers[kStrip];
    for (int v = 0; v < kVectors; ++v) {
      store(pivots + v * kLanes, pivot[v]);
      store(totals + v * kLanes, sums[v][0] + sums[v][1]);
      store(powers + v * kLanes, squares[v][0] + squares[v][1]);
    }
    const double count = pixels.count, each = 1 / count, before = count_of(c);
    const double weight = count / (before + count);
    const int width = kVectors * lanes;
#pragma GCC unroll 1  // GCC then vectorises it
    for (int i = 0; i < width; ++i) {
      const double shift = totals[i] * each;
      merge(c + i, pivots[i] + shift, powers[i] - shift * totals[i], before, weight);
      count_of(c + i) = before + count;
    }
  }

  // The pairwise update of Chan et al. `weight` is the new pixels' share of all.
  CDK_INLINE void merge(int64_t c, double mean, double squares, double before, double weight) {
    const double gap = mean - mean_of(c);
    squares_of(c) += squares + gap * gap * before * weight;
    mean_of(c) = mean_of(c) * (1 - weight) + mean * weight;
  }

  double& count_of(int64_t c) { return values_[kMargin + c]; }
  double& mean_of(int64_t c) { return values_[kMargin + channels_ + c]; }
  double& squares_of(int64_t c) { return values_[kMargin + 2 * channels_ + c]; }

  // Another thread's prefetcher would keep taking these sums' cache lines, if its own data lay
  // within a page of them.
  static constexpr int64_t kMargin = 4096 / sizeof(double);
  int64_t channels_;
  std::vector<double> values_;
};

}  // namespace CDK_ISA
}  // namespace cdk
