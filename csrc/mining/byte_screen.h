// A coarse screen for processors with AVX-512 VNNI, which multiply bytes at four times their
// float32 rate. Its bounds are about ten times as wide as the 16-bit ones. That suits mining,
// which wants one candidate in thousands.
#pragma once

#include "common/screen.h"

namespace cdk {
inline namespace CDK_ISA {

#ifdef __AVX512F__

// Stores a row y as the integers round(R y / step), with step = max |R y| / 127. The rotation R
// changes no product, and spreads a large value over kMixed, which makes the step finer. The
// instruction wants one side unsigned, so a panel holds the integers plus 128.
class ByteScreen : public ScreenBase {
 public:
  static constexpr bool kIsCoarse = true;
  static constexpr int kRows = kTileRows;
  // A rotated row lies on the stack. No sum of so many overflows, and r stays below 0.36.
  static constexpr int64_t kMostWidth = 8192;
  using Dots = IntVec[kRows][kTileVectors];
  struct Units {};

  struct Scale : RowScale {
    float error;  // the r of Note [Screening], measured: 0.8% for 2048 normal values
    int32_t sum;  // of the integers
  };

  ByteScreen(const float* centre, int64_t width)
      : ScreenBase(centre, width, round_up(width, kMixed * kLanes) / 4), slack_(float32_slack()) {}

  template <class T>
  CDK_FLATTEN Scale quantise(const T* row, Word* out) const {
    Vec mixed[kMostWidth / kLanes];
    const auto [squared_norm, peak] = centre_and_mix(row, mixed);
    if (!is_ordinary(squared_norm)) return {blank(squared_norm, out), 0, 0};

    const float inverse = 127 / peak, step = peak / (127 * std::sqrt(float{kMixed}));
    Vec squared_errors[4] = {};
    IntVec sums{};
    for (int64_t word = 0, count = words(); word < count; word += kLanes) {
      const auto rounded = [&](int quarter) {
        const Vec scaled = mixed[4 * word / kLanes + quarter] * inverse;
        const Vec error = _mm512_reduce_ps(scaled, _MM_FROUND_CUR_DIRECTION);  // x - round(x)
        squared_errors[quarter] += error * error;
        return _mm512_cvtps_epi32(scaled);
      };
      // Packing permutes the values, alike in every row.
      const __m512i low = _mm512_packs_epi32(rounded(0), rounded(1));
      const __m512i high = _mm512_packs_epi32(rounded(2), rounded(3));
      const IntVec bytes = (IntVec)_mm512_packs_epi16(low, high);
      sums = multiply_add<Vnni::bytes>(sums, bytes, IntVec{} + 0x01010101);
      *reinterpret_cast<IntVec*>(out + word) = bytes;
    }
    const float error = step * std::sqrt(total(squared_errors)) / std::sqrt(squared_norm);
    return {{step, squared_norm}, error, _mm512_reduce_add_epi32((__m512i)sums)};
  }

  void make_unsigned(Word* row) const {
    for (int64_t k = 0, count = words(); k < count; ++k) row[k] ^= 0x80808080;
  }

  template <int kVectors = kTileVectors>
  void multiply(const Units&, const Word* rows, const Word* panel, Dots& dots,
                Upcoming upcoming) const {
    dot_tile<IntVec, kVectors, Vnni::bytes>(rows, row_stride(), panel, words(), dots,
                                            upcoming.start, upcoming.step);
  }

  CDK_INLINE Bounds bounds(IntVec dots, Scale row, Vec steps, Vec squared_norms, Vec errors) const {
    const Vec norms = squared_norms + row.squared_norm;
    const Vec products = __builtin_convertvector(dots - 128 * row.sum, Vec);
    const Vec estimate = norms - products * (steps * (2 * row.step));
    return around(estimate, norms, errors * (1 + row.error) + (row.error + slack_));
  }

 private:
  static constexpr int kMixed = 8;

  struct Extent {
    float squared_norm, peak;  // of the centred row, and of the mixed one
  };

  static float total(const Vec (&v)[4]) { return sum_lanes(v[0] + v[1] + v[2] + v[3]); }

  // Writes sqrt(kMixed) R y: the Hadamard transform across each kMixed vectors, lane by lane.
  template <class T>
  CDK_INLINE Extent centre_and_mix(const T* row, Vec* mixed) const {
    constexpr int kLargerMagnitude = 0b1011;
    Vec squares[4] = {}, peaks[2] = {};
    for_each_group<kMixed>(row, [&](int64_t, auto... centred) {
      Vec v[] = {centred...};
#pragma GCC unroll 8
      for (int i = 0; i < kMixed; ++i) squares[i % 4] += v[i] * v[i];
#pragma GCC unroll 3
      for (int bit = 1; bit < kMixed; bit *= 2) {
#pragma GCC unroll 8
        for (int i = 0; i < kMixed; ++i) {
          if (i & bit) continue;
          const Vec sum = v[i] + v[i + bit], difference = v[i] - v[i + bit];
          v[i] = sum, v[i + bit] = difference;
        }
      }
#pragma GCC unroll 8
      for (int i = 0; i < kMixed; ++i) {
        peaks[i % 2] = _mm512_range_ps(peaks[i % 2], v[i], kLargerMagnitude);
        *mixed++ = v[i];
      }
    });
    return {total(squares), max_lanes(maximum(peaks[0], peaks[1]))};
  }

  float slack_;
};

#endif

// Returns f(that screen) where it runs and pays for a thread that takes so many rows, else false.
template <class F>
bool try_byte_screen([[maybe_unused]] const float* centre, [[maybe_unused]] int64_t width,
                     [[maybe_unused]] int64_t rows, [[maybe_unused]] const F& f) {
#ifdef __AVX512F__
  // With fewer, rounding the rows and scoring the survivors cost what the products save.
  constexpr int64_t kLeastWidth = 256, kLeastRows = 2048;
  const bool fits = kLeastWidth <= width && width <= ByteScreen::kMostWidth && kLeastRows <= rows;
  if (fits && has_vnni() && !has_amx()) return f(ByteScreen(centre, width));
#endif
  return false;
}

}  // namespace CDK_ISA
}  // namespace cdk
