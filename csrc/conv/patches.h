// The left side of a convolution as a product has a row for each pixel, which holds its patch.
#pragma once

#include "conv/epilogue.h"

namespace cdk {
inline namespace CDK_ISA {

inline bool is_pointwise(const Geometry& g) {
  return g.kernel == 1 && g.stride == 1 && g.padding == 0;
}

inline int64_t depth_of(const Geometry& g) { return g.kernel * g.kernel * g.in.channels; }

// Rows of a multiple of 4 KiB would share their cache sets.
inline int64_t padded(int64_t count) { return round_up(count, 2 * kLine) + kLine; }

// A pixel's patch: where it would start in the map, and the part of it that lies within the map.
struct Patch {
  int64_t corner, top, bottom, left, right;
};

// Calls f(row, patch) for each pixel. `row` counts from the first.
template <class F>
CDK_INLINE void for_each_patch(const Geometry& g, Range pixels, const F& f) {
  int64_t x = pixels.first % g.out.width, y = pixels.first / g.out.width % g.out.height;
  int64_t image = pixels.first / (g.out.width * g.out.height);
  for (int64_t row = 0; row < pixels.count;
       x = 0, image += ++y == g.out.height, y %= g.out.height) {
    const int64_t top = y * g.stride - g.padding, start = (image * g.in.height + top) * g.in.width;
    const int64_t first = std::max<int64_t>(0, -top), last = std::min(g.kernel, g.in.height - top);
    for (; x < g.out.width && row < pixels.count; ++x, ++row) {
      const int64_t left = x * g.stride - g.padding;
      f(row, Patch{(start + left) * g.in.channels, first, last, std::max<int64_t>(0, -left),
                   std::min(g.kernel, g.in.width - left)});
    }
  }
}

// Calls f(term, offset, count) for each line of a patch, with its place in the patch and in the
// map.
template <class F>
CDK_INLINE void for_each_line(const Geometry& g, const Patch& p, const F& f) {
  const int64_t channels = g.in.channels;
  for (int64_t line = p.top; line < p.bottom; ++line) {
    f((line * g.kernel + p.left) * channels, p.corner + (line * g.in.width + p.left) * channels,
      (p.right - p.left) * channels);
  }
}

// Copies some terms of each pixel's patch into a row of `out`. It writes whole vectors, and each
// line overwrites the surplus of the one before.
CDK_LOOP inline void gather(const Geometry g, const float* x, Range pixels, Range terms, float* out,
                            int64_t stride) {
  const int64_t run = g.kernel * g.in.channels, pitch = g.in.width * g.in.channels;
  const int64_t last_safe =
      terms.count == depth_of(g) ? (g.in.rows * g.in.height - g.kernel) * pitch - kLanes : -1;
  for_each_patch(g, pixels, [&](int64_t row, const Patch& p) {
    float* to = out + row * stride;
    if (p.bottom - p.top < g.kernel || p.right - p.left < g.kernel) {
      for (int64_t i = 0; i < terms.count; i += kLanes) store(to + i, Vec{});
    } else if (p.corner <=
               last_safe) {  // a stem's lines are so short that any more tests would show
      const float* from = x + p.corner;
      for (int64_t line = 0; line < g.kernel; ++line, from += pitch, to += run) {
        store(to, load_ahead(from, AllLanes{}));
        for (int64_t i = kLanes; i < run; i += kLanes) store(to + i, load(from + i));
      }
      return;
    }
    for_each_line(g, p, [&](int64_t term, int64_t offset, int64_t count) {
      const int64_t first = std::max(term, terms.first),
                    last = std::min(term + count, terms.last());
      for_each_vector(last - first, [&](int64_t i, auto lanes) {
        store(to + first - terms.first + i, load(x + offset + first - term + i, lanes));
      });
    });
  });
}

// The adjoint of `gather`, for whole patches.
CDK_LOOP inline void scatter(const Geometry g, const float* patches, int64_t stride, Range pixels,
                             float* x) {
  for_each_patch(g, pixels, [&](int64_t row, const Patch& p) {
    for_each_line(g, p, [&](int64_t term, int64_t offset, int64_t count) {
      for_each_vector(count, [&](int64_t i, auto lanes) {
        const Vec added = load(patches + row * stride + term + i, lanes);
        store(x + offset + i, load(x + offset + i, lanes) + added, lanes);
      });
    });
  });
}

}  // namespace CDK_ISA
}  // namespace cdk
