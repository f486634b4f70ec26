// The screen for Intel's matrix units (AMX), and the choice between the screens.
#pragma once

#include "common/screen.h"

// Compilers with that header come with an assembler that knows the instructions.
#if defined(__AVX512F__) && (__has_include(<amxtileintrin.h>) || __has_include(<amxintrin.h>))
#define CDK_AMX
#endif

namespace cdk {
inline namespace CDK_ISA {

#ifdef CDK_AMX

// This thread's eight tile registers, each 16 rows of 16 words. They are driven in assembly because
// GCC 12's intrinsics do not tell the optimiser which memory they touch.
class MatrixUnits {
 public:
  MatrixUnits() {
    static constexpr Shapes kFullTiles{.palette = 1,
                                       .row_bytes = {64, 64, 64, 64, 64, 64, 64, 64},
                                       .rows = {16, 16, 16, 16, 16, 16, 16, 16}};
    asm volatile("sttilecfg %0" : "=m"(earlier_));
    asm volatile("ldtilecfg %0" : : "m"(kFullTiles));
  }
  MatrixUnits(const MatrixUnits&) = delete;
  // torch shares these threads. Where it had set no shapes, this releases the tiles.
  ~MatrixUnits() { asm volatile("ldtilecfg %0" : : "m"(earlier_)); }

  template <int kTile>
  CDK_INLINE void zero() const {
    asm volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }

  template <int kTile>
  CDK_INLINE void load(const Word* first, int64_t stride) const {
    asm volatile("tileloadd (%0,%1,4), %%tmm%c2"
                 :
                 : "r"(first), "r"(stride), "i"(kTile)
                 : "memory");
  }

  // Leaves the first-level cache to what `load` reads.
  template <int kTile>
  CDK_INLINE void load_once(const Word* first, int64_t stride) const {
    asm volatile("tileloaddt1 (%0,%1,4), %%tmm%c2"
                 :
                 : "r"(first), "r"(stride), "i"(kTile)
                 : "memory");
  }

  template <int kTile>
  CDK_INLINE void store(Vec* first, int64_t stride) const {
    asm volatile("tilestored %%tmm%c2, (%0,%1,4)"
                 :
                 : "r"(first), "r"(stride), "i"(kTile)
                 : "memory");
  }

  // Adds the products of 16 rows and 16 columns of a panel, over 32 bfloat16 values.
  template <int kSums, int kRows, int kColumns>
  CDK_INLINE void multiply_add() const {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0"
                 :
                 : "i"(kSums), "i"(kRows), "i"(kColumns));
  }

 private:
  struct alignas(64) Shapes {
    uint8_t palette = 0, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };

  Shapes earlier_;
};

// Stores a row as bfloat16. Its step is the r of Note [Screening], measured: about 0.17%, where
// bfloat16 can only promise 0.39%. The members are those of IntegerScreen.
class MatrixScreen : public ScreenBase {
 public:
  static constexpr int kRows = 32;
  using Dots = Vec[kRows][kTileVectors];
  using Units = MatrixUnits;

  // r s is at most 2^-16, and each term of a product rounds its float32 sum.
  MatrixScreen(const float* centre, int64_t width)
      : ScreenBase(centre, width), slack_(0x1p-16f + width * 0x1p-23f + float32_slack()) {}

  template <class T>
  CDK_FLATTEN RowScale quantise(const T* row, Word* out) const {
    Vec squares[2] = {}, squared_errors[2] = {};
    const auto rounded = [&](Vec v, int half) {
      const BitsVec bits = ((BitsVec)v + 0x8000) & 0xffff0000;
      const Vec error = v - (Vec)bits;
      squares[half] += v * v;
      squared_errors[half] += error * error;
      return bits;
    };
    for_each_pair(row, [&](int64_t word, Vec low, Vec high) {
      *reinterpret_cast<BitsVec*>(out + word) = rounded(low, 0) >> 16 | rounded(high, 1);
    });
    const float squared_norm = sum_lanes(squares[0] + squares[1]);
    if (!is_ordinary(squared_norm)) return blank(squared_norm, out);
    const float squared_error = sum_lanes(squared_errors[0] + squared_errors[1]);
    return {std::sqrt(squared_error / squared_norm), squared_norm};
  }

  // Tiles 0 to 3 hold 32 x 32 sums, 4 and 5 their rows, and 6 and 7 their columns.
  template <int kVectors = kTileVectors>
  void multiply(const Units& units, const Word* rows, const Word* panel, Dots& dots,
                Upcoming upcoming) const {
    const int64_t stride = row_stride(), depth = words();
    const int64_t lines_per_step = ceil_div(upcoming.step * 16, 64 * (kVectors / 2));
    auto ahead = reinterpret_cast<uintptr_t>(upcoming.start);
    for (int v = 0; v < kVectors; v += 2) {
      units.zero<0>(), units.zero<1>(), units.zero<2>(), units.zero<3>();
      for (int64_t k = 0; k < depth; k += 16) {
        const Word* columns = panel + k * kTileColumns + v * kLanes;
        units.load_once<4>(rows + k, stride);
        units.load<6>(columns, kTileColumns);
        units.multiply_add<0, 4, 6>();
        units.load<7>(columns + kLanes, kTileColumns);
        units.multiply_add<1, 4, 7>();
        units.load_once<5>(rows + 16 * stride + k, stride);
        units.multiply_add<2, 5, 6>();
        units.multiply_add<3, 5, 7>();
        for (int64_t line = 0; line < lines_per_step; ++line, ahead += 64) {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
        }
      }
      units.store<0>(&dots[0][v], kTileColumns);
      units.store<1>(&dots[0][v + 1], kTileColumns);
      units.store<2>(&dots[16][v], kTileColumns);
      units.store<3>(&dots[16][v + 1], kTileColumns);
    }
  }

  CDK_INLINE Bounds bounds(Vec dots, RowScale row, Vec steps, Vec squared_norms) const {
    const Vec norms = squared_norms + row.squared_norm;
    return around(norms - 2 * dots, norms, steps + (row.step + slack_));
  }

 private:
  float slack_;
};

#endif

// Calls f with the fastest screen that this processor runs.
template <class F>
auto with_screen(const float* centre, int64_t width, const F& f) {
#ifdef CDK_AMX
  if (has_amx()) return f(MatrixScreen(centre, width));
#endif
  return f(IntegerScreen(centre, width));
}

}  // namespace CDK_ISA
}  // namespace cdk
