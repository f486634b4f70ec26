// Small float32 matrices that stay in cache, and the one product that all graph steps are made of.
#pragma once

#include "common/distance.h"
#include "graph/params.h"

namespace cdk {
inline namespace CDK_ISA {

// Rows are padded to whole vectors. A spare line keeps a column out of a single cache set.
class Matrix {
 public:
  Matrix(int64_t rows, int64_t width) : stride(round_up(width, 16) + 16), words_(rows * stride) {}

  float* operator[](int64_t row) const {
    return reinterpret_cast<float*>(words_.data()) + row * stride;
  }
  Vec* vectors(int64_t row) const { return reinterpret_cast<Vec*>((*this)[row]); }

  // The padding becomes 0.
  void read(const Rows& from, int64_t first, int64_t count) const {
    with_dtype(from.dtype, [&]<class T>(T) {
      for (int64_t r = 0; r < count; ++r) {
        const T* row = static_cast<const T*>(from.data) + (first + r) * from.width;
        Vec* out = vectors(r);
        for_each_vector(from.width, [=](int64_t c, auto lanes) {
          out[c / kLanes] = load_ahead(row + c, lanes);
        });
      }
    });
  }

  void write(const Rows& to, int64_t first, int64_t count) const {
    with_dtype(to.dtype, [&]<class T>(T) {
      for (int64_t r = 0; r < count; ++r) {
        T* row = static_cast<T*>(to.data) + (first + r) * to.width;
        const Vec* in = vectors(r);
        for_each_vector(to.width,
                        [=](int64_t c, auto lanes) { store(row + c, in[c / kLanes], lanes); });
      }
    });
  }

  const int64_t stride;

 private:
  Words words_;
};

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

template <int kRows, int kVectors>
CDK_INLINE void multiply_tile(const Product& p, int64_t row, int64_t column) {
  Vec sums[kRows][kVectors];
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      sums[r][v] =
          p.start ? load(p.start + (row + r) * p.start_stride + column + v * kLanes) : Vec{};
  }
  const float *left = p.left.data + row * p.left.row, *right = p.right + column;
  for (int64_t k = p.depth; k > 0; --k, left += p.left.step, right += p.right_stride) {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
      const Vec factor = broadcast(left[r * p.left.row]);
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) sums[r][v] += factor * load(right + v * kLanes);
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v)
      store(p.out + (row + r) * p.out_stride + column + v * kLanes, sums[r][v]);
  }
}

// 64 terms at a time, so that a panel of `right` stays in the first-level cache.
__attribute__((noinline)) CDK_FLATTEN inline void multiply(Product p) {
  for (int64_t remaining = p.depth; remaining > 0; remaining -= 64) {
    p.depth = std::min<int64_t>(remaining, 64);
    for_each_block<kTileVectors>(ceil_div(p.width, kLanes), [&](int64_t vector, auto vectors) {
      for_each_block<kTileRows>(p.rows, [&](int64_t row, auto rows) {
        multiply_tile<rows, vectors>(p, row, vector * kLanes);
      });
    });
    p.left.data += p.depth * p.left.step;
    p.right += p.depth * p.right_stride;
    p.start = p.out;
    p.start_stride = p.out_stride;
  }
}

}  // namespace CDK_ISA
}  // namespace cdk
