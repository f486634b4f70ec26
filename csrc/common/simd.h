// A float32 vector as wide as the instruction set being compiled (Note [Instruction sets]), with
// loads and stores that convert from and to the 16-bit types.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>
#include <utility>

#include "common/runtime.h"

#ifdef __x86_64__
// GCC 12 warns about the deliberately undefined vectors inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#define CDK_INLINE inline __attribute__((always_inline))
// Inlines everything that a function calls, so nested lambdas become one loop.
#define CDK_FLATTEN __attribute__((flatten))

namespace cdk {
inline namespace CDK_ISA {

constexpr Isa kIsa = Isa::CDK_ISA;
#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

using Vec = float __attribute__((vector_size(4 * kLanes)));
using IntVec = int32_t __attribute__((vector_size(4 * kLanes)));
using BitsVec = uint32_t __attribute__((vector_size(4 * kLanes)));
using ShortVec = uint16_t __attribute__((vector_size(2 * kLanes)));

// A lane count is either this tag or an int below kLanes.
using AllLanes = std::integral_constant<int, kLanes>;

// x - 0 is x for every x, -0 included, so this compiles to a bare broadcast.
CDK_INLINE Vec broadcast(float x) { return x - Vec{}; }

CDK_INLINE IntVec lane_index() {
  return []<int... I>(std::integer_sequence<int, I...>) {
    return IntVec{I...};
  }(std::make_integer_sequence<int, kLanes>{});
}

// These return b where either side is NaN.
CDK_INLINE Vec maximum(Vec a, Vec b) { return a > b ? a : b; }
CDK_INLINE Vec minimum(Vec a, Vec b) { return a < b ? a : b; }

CDK_INLINE Vec relu(Vec x) { return maximum(Vec{}, x); }

CDK_INLINE Vec absolute(Vec x) { return (Vec)((BitsVec)x & 0x7fffffff); }

// Bit i is set where lane i of a is at most lane i of b.
CDK_INLINE uint32_t at_most(Vec a, Vec b) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((Vec)(a <= b));
#elif defined(__SSE2__)
  return _mm_movemask_ps((Vec)(a <= b));
#else
  const IntVec bits = (a <= b) & IntVec{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

// Replaces the lanes from `lanes` on.
CDK_INLINE Vec pad(Vec v, AllLanes, float) { return v; }
CDK_INLINE Vec pad(Vec v, int lanes, float fill) {
  return lane_index() < lanes ? v : broadcast(fill);
}

template <int kStep = kLanes / 2, class Combine>
CDK_INLINE float reduce_lanes(Vec v, const Combine& combine) {
  if constexpr (kStep == 0) {
    return v[0];
  } else {
    const Vec partner = [&]<int... I>(std::integer_sequence<int, I...>) {
      return Vec{v[I ^ kStep]...};
    }(std::make_integer_sequence<int, kLanes>{});
    return reduce_lanes<kStep / 2>(combine(v, partner), combine);
  }
}

CDK_INLINE float sum_lanes(Vec v) {
  return reduce_lanes(v, [](Vec a, Vec b) { return a + b; });
}
CDK_INLINE float max_lanes(Vec v) {
  return reduce_lanes(v, [](Vec a, Vec b) { return maximum(a, b); });
}

CDK_INLINE BitsVec zero_extend(ShortVec v) {
#if defined(__AVX512F__)
  return (BitsVec)_mm512_cvtepu16_epi32((__m256i)v);
#elif defined(__AVX2__)
  return (BitsVec)_mm256_cvtepu16_epi32((__m128i)v);
#else
  return __builtin_convertvector(v, BitsVec);
#endif
}

CDK_INLINE Vec widen(ShortVec v, BFloat16) { return (Vec)(zero_extend(v) << 16); }

CDK_INLINE ShortVec narrow(Vec v, BFloat16) {
  const BitsVec bits = (BitsVec)v;
  const BitsVec nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  return __builtin_convertvector(v == v ? nearest_even : BitsVec{} + 0x7fc0, ShortVec);
}

CDK_INLINE Vec widen(ShortVec v, Half) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps((__m256i)v);
#elif defined(__AVX2__)
  return _mm256_cvtph_ps((__m128i)v);
#else
  const BitsVec bits = zero_extend(v), magnitude = bits & 0x7fff;
  const BitsVec normal = (magnitude << 13) + (112 << 23);  // exponent bias 15 -> 127
  const Vec subnormal = __builtin_convertvector((IntVec)magnitude, Vec) * 0x1p-24f;
  const BitsVec finite = magnitude < 0x400 ? (BitsVec)subnormal : normal;
  return (Vec)((magnitude >= 0x7c00 ? normal | 0x7f800000 : finite) | (bits & 0x8000) << 16);
#endif
}

CDK_INLINE ShortVec narrow(Vec v, Half) {
#if defined(__AVX512F__)
  return (ShortVec)_mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#elif defined(__AVX2__)
  return (ShortVec)_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT);
#else
  const BitsVec bits = (BitsVec)v & 0x7fffffff;
  const Vec magnitude = (Vec)bits;
  const BitsVec normal = (bits - (112 << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
  // Floats near 0.5 are 2^-24 apart, like float16's subnormals, so the addition does the rounding.
  const BitsVec subnormal = (BitsVec)(magnitude + 0.5f) - 0x3f000000;
  BitsVec half = magnitude < 0x1p-14f ? subnormal : normal;
  half = magnitude >= 65520.0f ? BitsVec{} + 0x7c00 : half;
  half = v == v ? half : BitsVec{} + 0x7e00;
  return __builtin_convertvector(half | (((BitsVec)v >> 16) & 0x8000), ShortVec);
#endif
}

// Lanes that are not read are 0.
template <class T, class Lanes = AllLanes>
CDK_INLINE Vec load(const T* p, Lanes lanes = {}) {
  constexpr bool kFloat = std::is_same_v<T, float>;
  if constexpr (!std::is_same_v<Lanes, AllLanes>) {
#if defined(__AVX512F__)
    const __mmask16 mask = (1u << lanes) - 1;
    if constexpr (kFloat) {
      return _mm512_maskz_loadu_ps(mask, p);
    } else {
      return widen((ShortVec)_mm256_maskz_loadu_epi16(mask, p), T{});
    }
#elif defined(__AVX2__)
    if constexpr (kFloat) return _mm256_maskload_ps(p, (__m256i)(lane_index() < lanes));
#endif
  }
  std::conditional_t<kFloat, Vec, ShortVec> raw{};
  std::memcpy(&raw, p, lanes * sizeof(T));
  if constexpr (kFloat) {
    return raw;
  } else {
    return widen(raw, T{});
  }
}

// A load that also requests the next page, where the hardware prefetcher would stop. That is worth
// a tenth of batch norm's time.
template <class T, class Lanes>
CDK_INLINE Vec load_ahead(const T* p, Lanes lanes) {
  __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(p) + 4096), 0, 2);
  return load(p, lanes);
}

template <class T, class Lanes = AllLanes>
CDK_INLINE void store(T* p, Vec v, Lanes lanes = {}) {
  constexpr bool kFloat = std::is_same_v<T, float>;
#if defined(__AVX512F__)
  if constexpr (!std::is_same_v<Lanes, AllLanes>) {
    const __mmask16 mask = (1u << lanes) - 1;
    if constexpr (kFloat) {
      return _mm512_mask_storeu_ps(p, mask, v);
    } else {
      return _mm256_mask_storeu_epi16(p, mask, (__m256i)narrow(v, T{}));
    }
  }
#endif
  // Typed stores, where memcpy would make the compiler reload every pointer after each of them.
  if constexpr (kFloat && std::is_same_v<Lanes, AllLanes>) {
    using Unaligned = float __attribute__((vector_size(4 * kLanes), aligned(4)));
    *reinterpret_cast<Unaligned*>(p) = v;
  } else if constexpr (kFloat) {
    for (int i = 0; i < lanes; ++i) p[i] = v[i];
  } else if constexpr (std::is_same_v<Lanes, AllLanes>) {
    using Unaligned = uint16_t __attribute__((vector_size(2 * kLanes), aligned(2)));
    *reinterpret_cast<Unaligned*>(p) = narrow(v, T{});
  } else {
    const ShortVec raw = narrow(v, T{});
    for (int i = 0; i < lanes; ++i) p[i].bits = raw[i];
  }
}

using Square = std::array<Vec, kLanes>;

template <class T>
CDK_INLINE Square load_square(const T* first, int64_t stride) {
  Square rows;
#pragma GCC unroll 16
  for (int row = 0; row < kLanes; ++row) rows[row] = load(first + row * stride);
  return rows;
}

// Each round interleaves the upper half of the rows with the lower half.
template <int kRounds = std::countr_zero(unsigned{kLanes})>
CDK_INLINE Square transposed(const Square& rows) {
  if constexpr (kRounds == 0) {
    return rows;
  } else {
    Square mixed;
    [&]<int... I>(std::integer_sequence<int, I...>) {
#pragma GCC unroll 8
      for (int row = 0; row < kLanes / 2; ++row) {
        const Vec upper = rows[row], lower = rows[row + kLanes / 2];
        mixed[2 * row] = Vec{(I % 2 ? lower[I / 2] : upper[I / 2])...};
        mixed[2 * row + 1] = Vec{(I % 2 ? lower[(kLanes + I) / 2] : upper[(kLanes + I) / 2])...};
      }
    }(std::make_integer_sequence<int, kLanes>{});
    return transposed<kRounds - 1>(mixed);
  }
}

// Note [Streaming stores]
// An ordinary store first reads the line that it overwrites. For an output too large to stay in
// cache, a non-temporal store skips that read. It needs aligned vectors and a closing fence.
// A line should be finished before the next is begun: on Zen 3, alternating half lines between a
// few places makes a kernel three times slower.
// `run` is the number of values after which the kernel's vectors start anew.
inline bool should_stream(const void* out, int64_t bytes, int64_t run) {
  constexpr int64_t kCacheBytes = 24 << 20;
  return bytes >= kCacheBytes && run % kLanes == 0 && reinterpret_cast<uintptr_t>(out) % 64 == 0;
}

inline bool should_stream(const void* out, const MapShape& shape) {
  return should_stream(out, shape.bytes(), shape.channels_last ? shape.channels : shape.positions);
}

template <class T, class Lanes>
CDK_INLINE void write(T* p, Vec v, Lanes lanes, [[maybe_unused]] bool stream) {
#ifdef __x86_64__
  if (std::is_same_v<Lanes, AllLanes> && stream) {
    if constexpr (std::is_same_v<T, float>) {
#if defined(__AVX512F__)
      return _mm512_stream_ps(p, v);
#elif defined(__AVX2__)
      return _mm256_stream_ps(p, v);
#else
      return _mm_stream_ps(p, v);
#endif
    } else {
#if defined(__AVX512F__)
      return _mm256_stream_si256(reinterpret_cast<__m256i*>(p), (__m256i)narrow(v, T{}));
#elif defined(__AVX2__)
      return _mm_stream_si128(reinterpret_cast<__m128i*>(p), (__m128i)narrow(v, T{}));
#endif
    }
  }
#endif
  store(p, v, lanes);
}

CDK_INLINE void finish_streaming() {
#ifdef __x86_64__
  _mm_sfence();
#endif
}

// Calls f(offset, lanes) for each vector of [0, count), the ragged last one included.
template <class F>
CDK_INLINE void for_each_vector(int64_t count, const F& f) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) f(i, AllLanes{});
  if (i < count) f(i, static_cast<int>(count - i));
}

// Calls f(first, size) over [0, count) in blocks of kSize, then one by one. `size` is a
// compile-time constant, so loops over it unroll.
template <int kSize, class F>
CDK_INLINE void for_each_block(int64_t count, const F& f) {
  int64_t i = 0;
  for (; i + kSize <= count; i += kSize) f(i, std::integral_constant<int, kSize>{});
  for (; i < count; ++i) f(i, std::integral_constant<int, 1>{});
}

}  // namespace CDK_ISA
}  // namespace cdk
