// The float32 product of matrices that are in cache.
#pragma once

#include "common/distance.h"

namespace cdk {
inline namespace CDK_ISA {

// Element (i, k) is data[i * row + k * step], so a transpose swaps the two strides.
struct Strided {
  const float* data;
  int64_t row, step;
};

// out = start + left right, over `rows` x `width` with `depth` terms. `start` may be null, one row
// with a stride of 0, or `out` itself. All but `left` are padded to whole vectors.
struct Product {
  int64_t rows, width, depth;
  Strided left;
  const float* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
  const float* start = nullptr;
  int64_t start_stride = 0;
};

// `start` is added last, so a long sum's rounding errors grow as those of its short parts do.
template <int kRows, int kVectors>
CDK_INLINE void multiply_tile(const Product& p, int64_t row, int64_t column) {
  const auto for_each_sum = [](const auto& f) {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) f(r, v);
    }
  };
  float* const out = p.out + row * p.out_stride + column;
  for_each_sum([&](int r, int v) { __builtin_prefetch(out + r * p.out_stride + v * kLanes, 1); });
  Vec sums[kRows][kVectors] = {};
  const float *left = p.left.data + row * p.left.row, *right = p.right + column;
  for (int64_t k = p.depth; k > 0; --k, left += p.left.step, right += p.right_stride) {
    for_each_sum([&](int r, int v) {
      sums[r][v] += broadcast(left[r * p.left.row]) * load(right + v * kLanes);
    });
  }
  if (p.start) {
    const float* start = p.start + row * p.start_stride + column;
    for_each_sum(
        [&](int r, int v) { sums[r][v] += load(start + r * p.start_stride + v * kLanes); });
  }
  for_each_sum([&](int r, int v) { store(out + r * p.out_stride + v * kLanes, sums[r][v]); });
}

// Like for_each_block, with pairs before the last single one.
template <int kSize, class F>
CDK_INLINE void for_each_block_or_pair(int64_t count, const F& f) {
  int64_t done = 0;
  for (; done + kSize <= count; done += kSize) f(done, std::integral_constant<int, kSize>{});
  for_each_block<2>(count - done, [&](int64_t first, auto size) { f(done + first, size); });
}

// 64 terms at a time, so that a panel of `right` stays in the first-level cache. Calls `between`
// before each tile.
template <class Between>
__attribute__((noinline)) CDK_FLATTEN void multiply(Product p, const Between& between) {
  for (int64_t remaining = p.depth; remaining > 0; remaining -= 64) {
    p.depth = std::min<int64_t>(remaining, 64);
    const int64_t width = ceil_div(p.width, kLanes);
    for_each_block_or_pair<kTileVectors>(width, [&](int64_t vector, auto vectors) {
      for_each_block_or_pair<kTileRows>(p.rows, [&](int64_t row, auto rows) {
        between();
        multiply_tile<rows, vectors>(p, row, vector * kLanes);
      });
    });
    p.left.data += p.depth * p.left.step;
    p.right += p.depth * p.right_stride;
    p.start = p.out;
    p.start_stride = p.out_stride;
  }
}

inline void multiply(const Product& p) {
  multiply(p, [] {});
}

}  // namespace CDK_ISA
}  // namespace cdk
