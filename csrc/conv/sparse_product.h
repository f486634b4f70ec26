// Note [Skipping zeros]
// After a ReLU, about half of a map is zero. This product takes one or two rows of its left side at
// a time, and visits only the terms that are not zero. A load of the right side then serves two
// sums at most. But a core loads two vectors in a cycle, as many as it multiplies, so the sums keep
// nearly their full speed while that side stays in the first-level cache. It must be packed.
//
// The order of a paired row's terms, and so its last bits, depend on the other row of its pair.
//
// Zero times infinity is NaN, and must stay so. The first row or pair therefore takes every term.
// If its sums are not all finite, the product skips nothing.
#pragma once

#include "common/product.h"

namespace cdk {
inline namespace CDK_ISA {

// Bit k is set where a row's term k is not zero.
using Nonzeros = uint64_t;

constexpr int kSparseTerms = 64;  // the depth of one product
// Its width, for pairs and for single rows. The sums fit the registers, and are whole cache lines.
// With AVX-512, the right side of a wider product would not fit the first-level cache.
constexpr int kPairedColumns = kLanes == 16 ? 128 : kLanes == 8 ? 48 : 16;
constexpr int kSparseColumns = kLanes == 8 ? 2 * kPairedColumns : kPairedColumns;

// The share of their registers that a whole product's panels fill.
inline double filled_share(int64_t width, int64_t panel) {
  return double(width / ceil_div(width, panel)) / panel;
}

// The widest panel of a whole product. Pairs share some loads, but leave a narrow panel few sums.
inline int64_t sparse_panel(int64_t width) {
  const bool is_paired = width <= kPairedColumns || filled_share(width, kPairedColumns) > 0.9;
  return is_paired ? kPairedColumns : kSparseColumns;
}

CDK_INLINE uint32_t nonzero_lanes(Vec v) {
  return at_most(absolute(v), Vec{}) ^ ((1 << kLanes) - 1);
}

// Whether a product of this width gains by skipping the zeros of `left`, by a sample of them.
inline bool gains_by_skipping(const float* left, int64_t count, int64_t width) {
  constexpr int64_t kSampled = 1024;
  if (kIsa == Isa::portable || width < 4 * kLanes || count < kSampled) return false;
  int64_t nonzeros = 0;
  for (uint32_t i = 0; i < kSampled / kLanes; ++i) {
    // Steps of the golden ratio fall evenly on the channels, however many there are.
    const int64_t place = i * 0x9e3779b9u * 0x1p-32 * (count - kLanes);
    nonzeros += std::popcount(nonzero_lanes(load(left + place)));
  }
  // Where the two products tie. A narrow one has fewer sums to set against a term's other work.
  // They were measured on Zen 5 with AVX-512, and on Zen 3 with AVX2.
  const int64_t panel = sparse_panel(width);
  const double filled = filled_share(width, panel);
  if (kLanes == 16) return nonzeros < (0.45 + 0.33 * filled) * kSampled;
  return nonzeros <
         (panel == kPairedColumns ? 0.1 + 0.63 * filled : 0.42 + 0.27 * filled) * kSampled;
}

// Writes one word for each row of a product's left side.
CDK_LOOP inline void find_nonzeros(const Product& p, Nonzeros* __restrict out) {
  for (int64_t row = 0; row < p.rows; ++row) {
    Nonzeros bits = 0;
    for_each_vector(p.depth, [&](int64_t k, auto lanes) {
      bits |= Nonzeros{nonzero_lanes(load(p.left + row * p.left_stride + k, lanes))} << k;
    });
    out[row] = bits;
  }
}

// sum + a b, with the load of b in the same instruction.
CDK_INLINE Vec plus_product(Vec sum, Vec a, const float* b) {
#ifdef __FMA__
  const auto& stored = *reinterpret_cast<const float (*)[kLanes]>(b);
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "m"(stored));
  return sum;
#else
  return sum + a * load(b);
#endif
}

// Finds one term's vectors in a product's right side, which must start with a whole strip.
class RightSide {
 public:
  CDK_INLINE explicit RightSide(const Product& p)
      : first_(p.right), one_(p.right_stride * sizeof(float)), three_(3 * one_) {
    hide(one_), hide(three_);
  }

  // Calls f(sum, address, vector). x86's forms of address reach eight strips from two pointers and
  // two strides.
  template <class F>
  CDK_INLINE void beside(auto& sums, int64_t term, const F& f) const {
    const char* a = reinterpret_cast<const char*>(first_ + term * kLine);
    hide(a);
    const char* b = a + one_;
    hide(b);
    const char* const strips[] = {
        a, b, a + 2 * one_, a + three_, a + 4 * one_, b + 4 * one_, a + 2 * three_, b + 2 * three_};
    sums.for_each([&](Vec& sum, int, int v) {
      const int strip = v * kLanes / kLine;
      f(sum, reinterpret_cast<const float*>(strips[strip]) + v * kLanes - strip * kLine, v);
    });
  }

  CDK_INLINE void add_to(auto& sums, const float* left, int64_t term) const {
    const Vec value = broadcast(left[term]);
    beside(sums, term, [&](Vec& sum, const float* at, int) { sum = plus_product(sum, value, at); });
  }

 private:
  const float* first_;
  int64_t one_, three_;
};

// Makes GCC read its pointers and strides from memory again. It would keep them in spare vector
// registers, from which they come back only after all the sums that are under way.
CDK_INLINE void forget_loads() {
  asm volatile("" ::: "memory");
#ifdef __AVX512F__
  asm volatile("" ::
                   : "xmm19", "xmm20", "xmm21", "xmm22", "xmm23", "xmm24", "xmm25", "xmm26",
                     "xmm27", "xmm28", "xmm29", "xmm30", "xmm31");
#endif
}

CDK_INLINE int64_t take_first(Nonzeros& terms) {
  return unsigned(__builtin_ctzll(std::exchange(terms, terms & (terms - 1))));
}

CDK_INLINE bool are_finite(auto& sums) {
  Vec probe = {};
  sums.for_each([&](Vec& sum, int, int) { probe += sum - sum; });
  return !nonzero_lanes(probe);
}

template <int kVectors, class Lanes, class Extras>
CDK_LOOP void multiply_rows(const Product& p, const Nonzeros* nonzeros, Lanes last_lanes,
                            Extras& extras) {
  Nonzeros taken_anyway = ~Nonzeros{} >> (kSparseTerms - p.depth);
  for (int64_t row = 0; row < p.rows; ++row) {
    forget_loads();
    TileSums<1, kVectors, Lanes> sums(row, last_lanes);
    extras.before(p, sums);

    const RightSide right(p);
    const float* left = p.left + row * p.left_stride;
    hide(left);
    for (Nonzeros terms = nonzeros[row] | taken_anyway; terms;)
      right.add_to(sums, left, take_first(terms));

    forget_loads();
    if (row == 0 && are_finite(sums)) taken_anyway = 0;
    sums.finish(p, extras);
  }
}

template <int kVectors, class Lanes, class Extras>
CDK_LOOP void multiply_pairs(const Product& p, const Nonzeros* nonzeros, Lanes last_lanes,
                             Extras& extras) {
  const Nonzeros all = ~Nonzeros{} >> (kSparseTerms - p.depth);
  Nonzeros taken_anyway = 0;
  for (int64_t row = 0; row < p.rows; row += 2) {
    forget_loads();
    // An odd last row is paired with itself.
    TileSums<1, kVectors, Lanes> upper(row, last_lanes),
        lower(std::min(row + 1, p.rows - 1), last_lanes);
    extras.before(p, upper);

    const RightSide right(p);
    const float *above = p.left + row * p.left_stride,
                *below = p.left + lower.first_row * p.left_stride;

    // The rows take turns with the terms that only one has. Then both take all that are left.
    const Nonzeros of_upper = nonzeros[row] | taken_anyway;
    const Nonzeros of_lower = nonzeros[lower.first_row] | taken_anyway;
    Nonzeros only_upper = of_upper & ~of_lower, only_lower = of_lower & ~of_upper;
    for (int n = std::min(std::popcount(only_upper), std::popcount(only_lower)); n > 0; --n) {
      right.add_to(upper, above, take_first(only_upper));
      right.add_to(lower, below, take_first(only_lower));
    }
    forget_loads();
    // This row's requests come only now, since a longer burst would stall the sums.
    extras.before(p, lower);
    const Nonzeros of_neither = row == 0 ? all & ~(of_upper | of_lower) : 0;
    for (Nonzeros rest = (of_upper & of_lower) | only_upper | only_lower | of_neither; rest;) {
      const int64_t term = take_first(rest);
      const Vec first = broadcast(above[term]), second = broadcast(below[term]);
      right.beside(upper, term, [&](Vec& sum, const float* at, int v) {
        const Vec shared = load(at);
        sum = plus_product(sum, first, shared);
        lower.values[0][v] = plus_product(lower.values[0][v], second, shared);
      });
    }

    forget_loads();
    if (row == 0 && !taken_anyway && !(are_finite(upper) && are_finite(lower))) {
      taken_anyway = all, row -= 2;
      continue;
    }
    upper.finish(p, extras);
    if (lower.first_row > row) lower.finish(p, extras);
  }
}

// A product of at most kSparseTerms terms, and at most `panel` columns, which is what
// `sparse_panel` gave. `extras` has no `with_terms`.
template <int kVectors = kSparseColumns / kLanes, class Lanes, class Extras>
void multiply_sparse(const Product& p, int64_t panel, const Nonzeros* nonzeros, Lanes last_lanes,
                     Extras& extras) {
  if constexpr (kVectors > 1) {
    if (p.width <= (kVectors - 1) * kLanes)
      return multiply_sparse<kVectors - 1>(p, panel, nonzeros, last_lanes, extras);
  }
  if constexpr (kVectors * kLanes <= kPairedColumns) {
    if (panel == kPairedColumns) return multiply_pairs<kVectors>(p, nonzeros, last_lanes, extras);
  }
  if constexpr (kSparseColumns > kPairedColumns)
    multiply_rows<kVectors>(p, nonzeros, last_lanes, extras);
}

}  // namespace CDK_ISA
}  // namespace cdk
