// What happens to a convolution's sums before they leave the cache.
#pragma once

#include <functional>

#include "common/activation.h"
#include "common/product.h"
#include "conv/params.h"

namespace cdk {
inline namespace CDK_ISA {

// A run of channels, pixels or tiles.
struct Range {
  int64_t first, count;

  int64_t last() const { return first + count; }
};

inline Range part(int64_t index, int64_t size, int64_t total) {
  return {index * size, std::min(size, total - index * size)};
}

// One of `parts` nearly equal runs, which start at multiples of `unit`.
inline Range share(int64_t index, int64_t parts, int64_t total, int64_t unit = 1) {
  const auto start = [&](int64_t i) {
    return std::min(ceil_div(total, unit) * i / parts * unit, total);
  };
  return {start(index), start(index + 1) - start(index)};
}

// The same epilogue, for the part of a float32 map that starts at this value.
inline Epilogue starting_at(Epilogue e, int64_t offset) {
  if (e.residual) e.residual = static_cast<const float*>(e.residual) + offset;
  return e;
}

// Applies an epilogue in place, to some channels of some pixels of a map.
CDK_LOOP inline void apply(const Epilogue& e, float* map, int64_t stride, Range pixels,
                           Range channels) {
  const float* const residual = static_cast<const float*>(e.residual);
  const auto with = [&](const auto& activate) {
    for_each_vector(channels.count, [&](int64_t offset, auto lanes) {
      const int64_t c = channels.first + offset;
      const Vec scale = e.scale ? load(e.scale + c, lanes) : broadcast(1);
      const Vec shift = e.shift ? load(e.shift + c, lanes) : Vec{};
      const Vec slope = e.slopes ? load(e.slopes + c, lanes) : Vec{};
      // A load waits long for a partial store to its cache line, so a few pixels load first.
      for_each_block<4>(pixels.count, [&](int64_t pixel, auto block) {
        const int64_t first = (pixels.first + pixel) * stride + c;
        Vec y[block];
        for (int r = 0; r < block; ++r) {
          y[r] = load(map + first + r * stride, lanes) * scale + shift;
          if (residual) y[r] += load(residual + first + r * stride, lanes);
        }
        for (int r = 0; r < block; ++r)
          store(map + first + r * stride, activate(y[r], slope), lanes);
      });
    });
  };
  if (is_clamp(e.activation))
    return with([clamp = Clamp(e.activation)](Vec y, Vec) { return clamp(y); });
  with([kind = e.activation](Vec y, Vec slope) { return activated(kind, y, slope); });
}

// Uninitialised, cache-line aligned floats.
class Floats : Words {
 public:
  using Words::Words;
  float* data() const { return reinterpret_cast<float*>(Words::data()); }
};

// A gradient that several threads sum, each over its own pixels. The first writes the result
// itself.
class PartialSums {
 public:
  PartialSums(float* out, int64_t size, int64_t parts)
      : out_(out), size_(size), parts_(parts), spare_((parts - 1) * size) {}

  float* at(int64_t index) const { return index ? spare_.data() + (index - 1) * size_ : out_; }

  void finish() const {
    parallel_for(size_, parts_ - 1, [&](int64_t begin, int64_t end) {
      for (int64_t index = 1; index < parts_; ++index) {
        std::transform(out_ + begin, out_ + end, at(index) + begin, out_ + begin, std::plus{});
      }
    });
  }

 private:
  float* const out_;
  const int64_t size_, parts_;
  const Floats spare_;
};

CDK_INLINE void copy(const float* from, int64_t count, float* to) {
  for_each_vector(count,
                  [&](int64_t i, auto lanes) { store(to + i, load(from + i, lanes), lanes); });
}

CDK_LOOP inline void transpose_block(const float* in, int64_t in_stride, int64_t rows,
                                     int64_t columns, float* out, int64_t out_stride) {
  for_each_vector(columns, [&](int64_t column, auto width) {
    for_each_vector(rows, [&](int64_t row, auto height) {
      Square square;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < height ? load(in + (row + i) * in_stride + column, width) : Vec{};
      }
      square = transposed(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < width) store(out + (column + i) * out_stride + row, square[i], height);
      }
    });
  });
}

// The threads worth starting for this many multiplications.
inline int64_t threads_for(int64_t work) {
  return std::clamp<int64_t>(work >> 17, 1, thread_count());
}

// Calls f(index) for each of `count` jobs, however small.
template <class F>
void for_each_job(int64_t count, const F& f) {
  parallel_for(count, 1 << 20, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) f(index);
  });
}

}  // namespace CDK_ISA
}  // namespace cdk
