// Bounds on distances from rounded products, shared by triplet mining and nearest-neighbour search.
//
// Note [Screening]
// Rows are taken about a common centre and rounded to 16 bits. If that moves a by at most
// r |a| and b by at most s |b|, then by Cauchy-Schwarz their squared distance is within
//   (r + s + r s + the float32 rounding of the sums) (|a|^2 + |b|^2)
// of its estimate. Only pairs that this bound cannot rule out are scored again, in float64 from the
// original values. So a result does not depend on which screen found it.
#pragma once

#include "common/distance.h"

namespace cdk {
inline namespace CDK_ISA {

// What is kept of a rounded row beside its words. Each screen says what its step is. Both are NaN
// for a non-finite row, which then fails every comparison.
struct RowScale {
  float step, squared_norm;
};

struct Bounds {
  Vec lower, upper;
};

// Memory that a product prefetches as it goes: `step` bytes for each word of a row.
struct Upcoming {
  const void* start;
  int64_t step;
};

// What the screens share: a word holds a few values of a centred row.
class ScreenBase {
 public:
  ScreenBase(const float* centre, int64_t width)
      : centre_(centre), width_(width), words_(round_up(width, 2 * kLanes) / 2) {}

  int64_t words() const { return words_; }
  // One spare line keeps a tile's rows out of each other's cache sets.
  int64_t row_stride() const { return round_up(words_, 16) + 16; }

 protected:
  static bool is_ordinary(float squared_norm) {
    return kTiny < squared_norm && squared_norm < kHuge;
  }

  // A row that is not ordinary is stored as zeros.
  RowScale blank(float squared_norm, Word* out) const {
    std::fill_n(out, words_, 0);
    return squared_norm <= kTiny ? RowScale{0, 0} : RowScale{kNan, kNan};
  }

  // What the centring and the squared norms may be off by.
  float float32_slack() const { return (width_ / kLanes + 32) * 0x1p-23f; }

  CDK_INLINE static Bounds around(Vec estimate, Vec norms, Vec slack) {
    const Vec margin = norms * slack + 1e-20f;  // the constant covers rows below kTiny
    return {estimate - margin, estimate + margin};
  }

  // Calls f(first value / 2, two vectors of the centred row), with zeros past its end.
  template <class T, class F>
  CDK_INLINE void for_each_pair(const T* row, const F& f) const {
    const float* centre = centre_;
    const int64_t width = width_;
    const auto centred = [=](int64_t i, auto lanes) {
      return load(row + i, lanes) - load(centre + i, lanes);
    };
    const auto tail = [=](int64_t i) {
      if (i + kLanes <= width) return centred(i, AllLanes{});
      return i < width ? centred(i, static_cast<int>(width - i)) : Vec{};
    };
    int64_t i = 0;
    for (; i + 2 * kLanes <= width; i += 2 * kLanes) {
      f(i / 2, centred(i, AllLanes{}), centred(i + kLanes, AllLanes{}));
    }
    if (i < width) f(i / 2, tail(i), tail(i + kLanes));
  }

 private:
  static constexpr float kTiny = 1e-26f, kHuge = 5e37f;

  const float* centre_;
  int64_t width_, words_;
};

// Stores a row y as the integers round(y / step), with step = |y| / 32000. Every x86 vector unit
// multiplies those at twice its float32 rate, and no 32-bit sum can overflow, so the products are
// exact. Here r = sqrt(D) / 64000, which makes the bound 0.14% at D = 2048.
class IntegerScreen : public ScreenBase {
 public:
  static constexpr int kRows = kTileRows;
  using Dots = IntVec[kRows][kTileVectors];
  // A thread holds one of these while it multiplies. The vector units need no setting up.
  struct Units {};

  IntegerScreen(const float* centre, int64_t width) : ScreenBase(centre, width) {
    const float r = std::sqrt(static_cast<float>(width)) * (0.51f / kNorm);
    slack_ = 2 * r + r * r + float32_slack();
  }

  template <class T>
  CDK_FLATTEN RowScale quantise(const T* row, Word* out) const {
    Vec low_squares{}, high_squares{};
    for_each_pair(row, [&](int64_t, Vec low, Vec high) {
      low_squares += low * low;
      high_squares += high * high;
    });
    const float squared_norm = sum_lanes(low_squares + high_squares);
    if (!is_ordinary(squared_norm)) return blank(squared_norm, out);
    const float step = std::sqrt(squared_norm) / kNorm, inverse = 1 / step;
    for_each_pair(row, [=](int64_t word, Vec low, Vec high) {
      // Adding 1.5 * 2^23 rounds to an integer and leaves it in the low bits.
      const auto rounded = [=](Vec v) { return (BitsVec)(v * inverse + 0x1.8p23f); };
      *reinterpret_cast<BitsVec*>(out + word) = (rounded(low) & 0xffff) | rounded(high) << 16;
    });
    return {step, squared_norm};
  }

  // The products of kRows rows with a panel's first kVectors * kLanes columns.
  template <int kVectors = kTileVectors>
  void multiply(const Units&, const Word* rows, const Word* panel, Dots& dots,
                Upcoming upcoming) const {
    dot_tile<IntVec, kVectors>(rows, row_stride(), panel, words(), dots, upcoming.start,
                               upcoming.step);
  }

  // Brackets the squared distances between one row and a vector of columns.
  CDK_INLINE Bounds bounds(IntVec dots, RowScale row, Vec steps, Vec squared_norms) const {
    const Vec norms = squared_norms + row.squared_norm;
    const Vec estimate = norms - __builtin_convertvector(dots, Vec) * (steps * (2 * row.step));
    return around(estimate, norms, broadcast(slack_));
  }

 private:
  static constexpr float kNorm = 32000;

  float slack_;
};

}  // namespace CDK_ISA
}  // namespace cdk
