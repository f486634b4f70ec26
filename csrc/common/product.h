// The float32 product of matrices that are in cache.
//
// Where two threads share a core, a loop's count of instructions decides its speed. So the sums
// take four terms in a turn, and whatever else a tile does is kept out of that loop.
#pragma once

#include "common/distance.h"

namespace cdk {
inline namespace CDK_ISA {

// One loop with all its lambdas inlined, whose registers the caller does not share.
#define CDK_LOOP __attribute__((noinline)) CDK_FLATTEN

constexpr int64_t kLine = 16;  // the floats in a cache line

// Asks for a line in the second-level cache. GCC drops a call that does nothing else, and the empty
// statement prevents that.
//
// A line that `is_read_once` does not go on to the last-level cache. On one image, a network's
// weights would otherwise push its maps and the interpreter's objects out of that cache.
CDK_INLINE void request(const void* address, bool is_read_once = false) {
  is_read_once ? __builtin_prefetch(address, 0, 0) : __builtin_prefetch(address, 0, 2);
  asm volatile("");
}

// Hides where a value came from. GCC would otherwise work out every address that follows from it
// beforehand, and run out of registers.
CDK_INLINE void hide(auto& value) { asm("" : "+r"(value)); }

// sum + a b. Left to itself, GCC reorders an unrolled tile's steps, and then spills its sums.
CDK_INLINE Vec plus_product(Vec sum, Vec a, Vec b) {
#ifdef __FMA__
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
#else
  return sum + a * b;
#endif
}

// out = start + left right, over `rows` x `width` with `depth` terms. `start` may be null, one row
// with a stride of 0, or `out` itself. It is added last, so a long sum's rounding errors grow as
// those of its short parts do. `right` is padded to whole vectors.
struct Product {
  int64_t rows, width, depth;
  const float* left;
  int64_t left_stride;
  const float* right;
  int64_t right_stride;
  float* out;
  int64_t out_stride;
  const float* start = nullptr;
  int64_t start_stride = 0;
};

// plain   every matrix is stored row by row
// turned  `left` is stored as its transpose
// packed  `right` is [strips, depth, kLine], and its stride is that of a strip
enum class Form { plain, turned, packed };

// The sums that stay in registers. Only `last_lanes` of each row's last vector count.
template <int kRows, int kVectors, class Lanes = AllLanes>
struct TileSums {
  // An initialiser of the array would become a `rep stos`, which takes as long as ten terms.
  CDK_INLINE explicit TileSums(int64_t row = 0, Lanes lanes = {})
      : first_row(row), last_lanes(lanes) {
    for_each([](Vec& sum, int, int) { sum = Vec{}; });
  }

  // Calls f(sum, row, vector). Unless every index is a constant, GCC keeps the sums in memory.
  template <class F>
  CDK_INLINE void for_each(const F& f) {
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 16
      for (int v = 0; v < kVectors; ++v) f(values[r][v], r, v);
    }
  }

  // Calls f(sum, column, lanes), row by row.
  template <class F>
  CDK_INLINE void beside_columns(const F& f) {
    for_each([&](Vec& sum, int, int v) {
      v < kVectors - 1 ? f(sum, v * kLanes, AllLanes{}) : f(sum, v * kLanes, last_lanes);
    });
  }

  // Calls f(sum, address, lanes) with each sum's place in a matrix of the shape of `out`.
  template <class T, class F>
  CDK_INLINE void beside(T* matrix, int64_t stride, const F& f) {
    T* line = matrix + first_row * stride;
    for_each([&](Vec& sum, int, int v) {
      if (v == 0) hide(line);
      if (v < kVectors - 1) return f(sum, line + v * kLanes, AllLanes{});
      f(sum, line + v * kLanes, last_lanes);
      line += stride;
    });
  }

  CDK_INLINE void add(const float* matrix, int64_t stride) {
    beside(matrix, stride, [](Vec& sum, const float* at, auto lanes) { sum += load(at, lanes); });
  }

  CDK_INLINE void finish(const Product& p, auto& extras) {
    if (p.start) add(p.start, p.start_stride);
    extras.after(p, *this);
    beside(p.out, p.out_stride, [](Vec sum, float* at, auto lanes) { store(at, sum, lanes); });
  }

  CDK_INLINE void request_beside(const float* matrix, int64_t stride) const {
    const float* line = matrix + first_row * stride;
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r, line += stride) {
      hide(line);
      for (int column = 0; column < kVectors * kLanes; column += kLine) request(line + column);
    }
  }

  int64_t first_row;
  Lanes last_lanes;
  Vec values[kRows][kVectors];
};

// What a product does beside its sums: before a tile, with every fourth term, and before the tile
// is stored. A caller derives from this, and hides the steps that it needs.
struct NoExtras {
  void before(const Product&, const auto&) {}
  void with_terms(const Product&) {}
  void after(const Product&, auto&) {}
};

// Memory that will be needed soon. Its requests are spread over the work before, since a burst
// would fill the queue of misses and stall the sums.
class Upcoming {
 public:
  Upcoming() = default;

  // For `count` floats, over this many turns. A turn asks for one line at most.
  Upcoming(const float* first, int64_t count, int64_t turns)
      : next_(reinterpret_cast<uintptr_t>(first)),
        step_(std::min(ceil_div(4 * count, std::max<int64_t>(turns, 1)), 4 * kLine)) {}

  CDK_INLINE void request_at(int64_t offset) const {
    request(reinterpret_cast<const float*>(next_) + offset);
  }

  CDK_INLINE void advance(bool is_read_once = false) {
    request(reinterpret_cast<const void*>(next_), is_read_once);
    next_ += step_;
  }

 private:
  uintptr_t next_, step_;
};

// How often one panel of a product calls `with_terms`.
constexpr int64_t turns_in_panel(int64_t rows, int64_t depth) {
  return ceil_div(rows, kTileRows) * (depth / 4);
}

template <int kRows, int kVectors, Form kForm, class Lanes, class Extras>
CDK_LOOP void multiply_tiles(const Product& p, int64_t first, int64_t last, Lanes last_lanes,
                             Extras& __restrict extras) {
  constexpr bool kIsTurned = kForm == Form::turned, kIsPacked = kForm == Form::packed;
  const int64_t row = kIsTurned ? 1 : p.left_stride, step = kIsTurned ? p.left_stride : 1;
  const int64_t next_term = kIsPacked ? kLine : p.right_stride;
  const int64_t next_line = kIsPacked ? p.right_stride : kLine;
  for (; first < last; first += kRows) {
    TileSums<kRows, kVectors, Lanes> sums(first, last_lanes);
    extras.before(p, sums);

    const float *left[kRows], *right = p.right;
#pragma GCC unroll 6
    for (int r = 0; r < kRows; ++r) left[r] = p.left + (first + r) * row;
    const auto add_terms = [&](int count) {
#pragma GCC unroll 4
      for (int k = 0; k < count; ++k) {
        Vec columns[kVectors];
#pragma GCC unroll 4
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = load(right + v * kLanes / kLine * next_line + v * kLanes % kLine);
        }
        sums.for_each([&](Vec& sum, int r, int v) {
          sum = plus_product(sum, broadcast(kIsTurned ? left[0][r] : left[r][k]), columns[v]);
        });
        right += next_term;
        if (kIsTurned) left[0] += step, hide(left[0]);
        if (!kIsPacked) hide(right);
      }
#pragma GCC unroll 6
      for (int r = 0; r < (kIsTurned ? 0 : kRows); ++r) left[r] += count, hide(left[r]);
    };
    const float* const end = left[0] + p.depth * step;
#pragma GCC unroll 1
    for (int64_t odd = p.depth & 3; odd > 0; --odd) add_terms(1);
    while (left[0] != end) extras.with_terms(p), add_terms(4);

    sums.finish(p, extras);
  }
}

// A product that is at most one tile wide.
template <Form kForm, int kVectors = kTileVectors, class Lanes, class Extras>
void multiply_panel(const Product& p, Lanes last_lanes, Extras& extras) {
  if constexpr (kVectors > 1) {
    if (p.width <= (kVectors - 1) * kLanes)
      return multiply_panel<kForm, kVectors - 1>(p, last_lanes, extras);
  }
  // Two tiles of four rows keep the units busy, and one of two rows would not.
  const int64_t sixes = p.rows % 6 == 2 && p.rows > 6 ? p.rows - 8 : p.rows / 6 * 6;
  const int64_t fours = sixes + (p.rows - sixes) / 4 * 4;
  if (sixes > 0) multiply_tiles<6, kVectors, kForm>(p, 0, sixes, last_lanes, extras);
  if (fours > sixes) multiply_tiles<4, kVectors, kForm>(p, sixes, fours, last_lanes, extras);
  if (p.rows > fours) multiply_tiles<1, kVectors, kForm>(p, fours, p.rows, last_lanes, extras);
}

// Here `out` and `start` are padded to whole vectors too. It takes 64 terms at a time, so that a
// panel of `right` stays in the first-level cache.
template <Form kForm = Form::plain, class Extras = NoExtras>
void multiply(const Product& whole, Extras extras = {}) {
  for (int64_t term = 0; term < whole.depth; term += 64) {
    Product p = whole;
    p.depth = std::min<int64_t>(whole.depth - term, 64);
    p.left += term * (kForm == Form::turned ? p.left_stride : 1), p.right += term * p.right_stride;
    if (term > 0) p.start = p.out, p.start_stride = p.out_stride;
    for (int64_t column = 0; column < whole.width; column += kTileColumns) {
      p.width = std::min<int64_t>(kTileColumns, whole.width - column);
      multiply_panel<kForm>(p, AllLanes{}, extras);
      p.right += kTileColumns, p.out += kTileColumns, p.start += p.start ? kTileColumns : 0;
    }
  }
}

}  // namespace CDK_ISA
}  // namespace cdk
