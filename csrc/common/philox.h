// Note [Philox draws]
// Philox4x32-10 (Salmon et al., SC 2011) maps a counter and a key to four random words, with no
// state. The draw for (row, unit) is word unit % 4 of the counter (unit / 4, row's low half, row's
// high half, 0), keyed by the seed's halves. Every back end follows that rule, so a mask depends on
// neither threads nor tiling, and backward draws it again instead of storing it. A word w stands
// for u = (w / 512 + 1/2) / 2^23, which float32 holds exactly and which is never 0 or 1.
#pragma once

#include "common/simd.h"

namespace cdk {
inline namespace CDK_ISA {

// One 32-bit word in the low half of each lane. The high halves may hold anything.
using WideVec = uint64_t __attribute__((vector_size(4 * kLanes)));

CDK_INLINE WideVec multiply_low_halves(WideVec a, uint32_t b) {
#if defined(__AVX512F__)
  return (WideVec)_mm512_mul_epu32((__m512i)a, _mm512_set1_epi64(b));
#elif defined(__AVX2__)
  return (WideVec)_mm256_mul_epu32((__m256i)a, _mm256_set1_epi64x(b));
#elif defined(__SSE2__)
  return (WideVec)_mm_mul_epu32((__m128i)a, _mm_set1_epi64x(b));
#else
  return (a & 0xffffffff) * b;
#endif
}

// The draws of one row for kVectors * kLanes units from `unit` on, a multiple of 4.
template <int kVectors>
CDK_INLINE void draw_uniform(uint64_t seed, uint64_t row, int64_t unit, Vec (&u)[kVectors]) {
  constexpr int kCounters = kLanes / 2;
  constexpr auto kIndices = std::make_integer_sequence<int, kCounters>{};
  const WideVec step = []<int... I>(std::integer_sequence<int, I...>) {
    return WideVec{I...};
  }(kIndices);
  WideVec words[kVectors / 2][4];  // independent chains hide the multiplier's latency
#pragma GCC unroll 4
  for (int h = 0; h < kVectors / 2; ++h) {
    words[h][0] = step + static_cast<uint64_t>(unit / 4 + h * kCounters);
    words[h][1] = WideVec{} + row;
    words[h][2] = WideVec{} + (row >> 32);
    words[h][3] = WideVec{};
  }
#pragma GCC unroll 10
  for (uint32_t round = 0; round < 10; ++round) {
    const uint32_t key0 = seed + round * 0x9E3779B9u, key1 = (seed >> 32) + round * 0xBB67AE85u;
#pragma GCC unroll 4
    for (auto& w : words) {
      const WideVec first = multiply_low_halves(w[0], 0xD2511F53u);
      const WideVec second = multiply_low_halves(w[2], 0xCD9E8D57u);
      w[0] = (second >> 32) ^ w[1] ^ key0;
      w[1] = second;
      w[2] = (first >> 32) ^ w[3] ^ key1;
      w[3] = first;
    }
  }
#pragma GCC unroll 4
  for (int h = 0; h < kVectors / 2; ++h) {
    const WideVec front = (words[h][0] & 0xffffffff) | words[h][1] << 32;
    const WideVec back = (words[h][2] & 0xffffffff) | words[h][3] << 32;
    const auto zipped = [&]<int kFrom, int... I>(std::integer_sequence<int, I...>) {
      const auto bits =
          (BitsVec)__builtin_shufflevector(front, back, (kFrom + I / 2 + I % 2 * kCounters)...);
      return (Vec)(bits >> 9 | 0x3f800000) - (1 - 0x1p-24f);
    };
    u[2 * h] = zipped.template operator()<0>(kIndices);
    u[2 * h + 1] = zipped.template operator()<kCounters / 2>(kIndices);
  }
}

// Calls f(unit, u) for each vector of one row's units. The last may run past `units`.
template <int kVectors = 4, class F>
CDK_INLINE void for_each_draw(uint64_t seed, uint64_t row, int64_t units, const F& f) {
  for (int64_t first = 0; first < units; first += kVectors * kLanes) {
    Vec u[kVectors];
    draw_uniform(seed, row, first, u);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      if (first + v * kLanes < units) f(first + v * kLanes, u[v]);
    }
  }
}

}  // namespace CDK_ISA
}  // namespace cdk
