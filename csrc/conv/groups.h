// How a vector of a pixel's outputs finds its inputs. A group's width is a power of two, and at
// most kLanes. `reader(member, lanes)` takes a vector's address, and gives each lane that member of
// its own group.
#pragma once

#include "conv/epilogue.h"

namespace cdk {
inline namespace CDK_ISA {

struct SingleChannels {
  static constexpr int width = 1;

  CDK_INLINE auto reader(int, auto lanes) const {
    return [=](const float* at) { return load(at, lanes); };
  }
};

// A vector holds several groups.
struct NarrowGroups {
  int width;

  CDK_INLINE auto reader(int member, auto lanes) const {
    return [=, sources = (lane_index() & -width) + member](const float* at) -> Vec {
      const Vec values = load(at, lanes);
#if defined(__AVX512F__)
      return _mm512_permutexvar_ps((__m512i)sources, values);
#elif defined(__AVX2__)
      return _mm256_permutevar_ps(values, (__m256i)sources);  // no group crosses the middle
#else
      Vec picked;
      for (int lane = 0; lane < kLanes; ++lane) picked[lane] = values[sources[lane]];
      return picked;
#endif
    };
  }
};

// A vector is one group.
struct WholeVectors {
  static constexpr int width = kLanes;

  CDK_INLINE auto reader(int member, auto) const {
    return [=](const float* at) { return broadcast(at[member]); };
  }
};

// Swaps the inputs and the outputs of each group, in one tap of packed filters: [width, kStrip].
inline void transpose_groups(const float* from, int64_t width, float* to) {
  if (width == 1) return copy(from, kStrip, to);
  for (int64_t member = 0; member < width; ++member) {
    for (int64_t c = 0; c < kStrip; ++c)
      to[member * kStrip + c] = from[(c & (width - 1)) * kStrip + (c & -width) + member];
  }
}

}  // namespace CDK_ISA
}  // namespace cdk
