// Tiles of dot products, and exact distances.
#pragma once

#include <bit>
#include <cmath>
#include <memory>
#include <new>

#include "common/simd.h"

namespace cdk {
inline namespace CDK_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // fills the registers: 32 or 16
constexpr int kTileColumns = kTileVectors * kLanes;

// Four bytes of one row, two 16-bit values or one float32.
using Word = int32_t;

// Uninitialised, cache-line aligned words.
class Words {
 public:
  explicit Words(int64_t count) : data_(new (std::align_val_t{64}) Word[count]) {
    prefer_huge_pages(data_, count * sizeof(Word));
  }
  Words(const Words&) = delete;
  ~Words() { ::operator delete[](data_, std::align_val_t{64}); }
  Word* data() const { return data_; }

 private:
  Word* data_;
};

// Adds the products of two pairs of 16-bit values. AVX-512 VNNI does that in one instruction.
template <bool kVnni>
CDK_INLINE IntVec multiply_add(IntVec sum, IntVec a, IntVec b) {
#if defined(__AVX512F__)
  // GCC 12 copies the accumulator around VNNI's intrinsics, which spills a full tile.
  if constexpr (kVnni) {
    asm("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  } else {
    sum += (IntVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
    asm("" : "+v"(sum));
  }
  return sum;
#elif defined(__AVX2__)
  sum += (IntVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(sum));  // keeps each add beside its product, and so the tile in registers
  return sum;
#elif defined(__SSE2__)
  return sum + (IntVec)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
  const auto low = [](IntVec v) { return (IntVec)((BitsVec)v << 16) >> 16; };
  return sum + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

template <bool>
CDK_INLINE Vec multiply_add(Vec sum, IntVec a, IntVec b) {
  return sum + (Vec)a * (Vec)b;
}

template <class F>
CDK_INLINE void for_each_bit(uint32_t bits, const F& f) {
  for (; bits; bits &= bits - 1) f(std::countr_zero(bits));
}

// A panel holds kTileColumns rows transposed, as [word, column].
inline Word* panel_column(Word* panels, int64_t words, int64_t column) {
  return panels + column / kTileColumns * kTileColumns * words + column % kTileColumns;
}

inline void put_in_panel(const Word* row, int64_t words, int64_t column, Word* panels) {
  Word* out = panel_column(panels, words, column);
  for (int64_t k = 0; k < words; ++k) out[k * kTileColumns] = row[k];
}

// The dot products of kTileRows rows with a panel's first kVectors * kLanes columns. `Sum` is
// IntVec for integers and Vec for float32. Each is summed in the order of its words, wherever
// it lies in a tile. Meanwhile `step` bytes per word are prefetched from `upcoming`.
template <class Sum, int kVectors = kTileVectors, bool kVnni = false>
__attribute__((noinline)) void dot_tile(const Word* rows, int64_t stride, const Word* panel,
                                        int64_t words, Sum (&out)[kTileRows][kTileVectors],
                                        const void* upcoming, int64_t step) {
  if constexpr (kLanes == 16 && std::is_same_v<Sum, IntVec> && !kVnni) {
    if (has_vnni())
      return dot_tile<Sum, kVectors, true>(rows, stride, panel, words, out, upcoming, step);
  }
  Sum sums[kTileRows][kVectors] = {};
  auto ahead = reinterpret_cast<uintptr_t>(upcoming);
  for (int64_t k = 0; k < words; ++k, panel += kTileColumns, ahead += step) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
#pragma GCC unroll 6
    for (int r = 0; r < kTileRows; ++r) {
      const IntVec word = IntVec{} + rows[r * stride + k];
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        sums[r][v] =
            multiply_add<kVnni>(sums[r][v], word, reinterpret_cast<const IntVec*>(panel)[v]);
      }
    }
  }
#pragma GCC unroll 6
  for (int r = 0; r < kTileRows; ++r) {
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) out[r][v] = sums[r][v];
  }
}

// |a - b|^2 in float64.
template <class T>
CDK_FLATTEN double exact_squared_distance(const float* a, const T* b, int64_t width) {
  using Doubles = double __attribute__((vector_size(4 * kLanes)));
  const auto half = [](Vec v, auto first) {
#if defined(__AVX512F__)
    return _mm512_cvtps_pd(_mm512_extractf32x8_ps(v, first / 8));
#elif defined(__AVX2__)
    return _mm256_cvtps_pd(_mm256_extractf128_ps(v, first / 4));
#else
    return Doubles{v[+first], v[first + 1]};
#endif
  };
  constexpr std::integral_constant<int, 0> kLow;
  constexpr std::integral_constant<int, kLanes / 2> kHigh;
  Doubles low_sum{}, high_sum{};
  for_each_vector(width, [&](int64_t i, auto lanes) {
    const Vec x = load(a + i, lanes), y = load(b + i, lanes);
    const Doubles low = half(x, kLow) - half(y, kLow), high = half(x, kHigh) - half(y, kHigh);
    low_sum += low * low;
    high_sum += high * high;
  });
  double total = 0;
  for (int i = 0; i < kLanes / 2; ++i) total += low_sum[i] + high_sum[i];
  return total;
}

}  // namespace CDK_ISA
}  // namespace cdk
