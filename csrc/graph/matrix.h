// Small float32 matrices that stay in cache.
#pragma once

#include "common/product.h"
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

}  // namespace CDK_ISA
}  // namespace cdk
