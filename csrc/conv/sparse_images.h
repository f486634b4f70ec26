// Chooses the images whose zeros are skipped. Equal images must give equal bits wherever they
// stand, since clustering knows duplicates by those. So each is judged alone, and its pixels are
// paired in a way that depends on neither the batch nor the threads.
#pragma once

#include "conv/epilogue.h"
#include "conv/sparse_product.h"

namespace cdk {
inline namespace CDK_ISA {

class SparseImages {
 public:
  SparseImages(const Geometry& g, const float* map) : area_(g.out.height * g.out.width) {
    if (!g.skips_zeros || area_ < 16) return;
    const int64_t size = g.in.height * g.in.width * g.in.channels;
    for (int64_t image = 0; image < g.in.rows; ++image)
      is_sparse_.push_back(gains_by_skipping(map + image * size, size, g.out.channels));
    any_ = std::ranges::count(is_sparse_, true) > 0;
  }

  bool any() const { return any_; }

  // Calls f(pixels, is_sparse) for each run that one product may take. Both ends of the block move
  // back to the start of their pair.
  template <class F>
  void for_each_run(Range block, const F& f) const {
    if (!any_) return f(block, false);
    const auto pair_at = [&](int64_t pixel) { return pixel - pixel % area_ % 2; };
    for (int64_t first = pair_at(block.first), last = pair_at(block.last()); first < last;) {
      const bool is_sparse = is_sparse_[first / area_], may_go_on = !is_sparse || area_ % 2 == 0;
      int64_t end = (first / area_ + 1) * area_;
      while (may_go_on && end < last && is_sparse_[end / area_] == is_sparse) end += area_;
      f(Range{first, std::min(end, last) - first}, is_sparse);
      first = end;
    }
  }

 private:
  const int64_t area_;
  std::vector<bool> is_sparse_;
  bool any_ = false;
};

}  // namespace CDK_ISA
}  // namespace cdk
