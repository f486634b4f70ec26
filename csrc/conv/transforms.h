// Note [Winograd]
// A 4 x 4 tile of outputs depends on a 6 x 6 patch d of inputs and a 3 x 3 filter g:
//   y = A' [(G g G') * (B' d B)] A,  with * elementwise.
// That is 36 products where the direct sum has 144. Summed over channels, each of the 36 becomes
// one matrix product. The filter's gradient is the adjoint: G' [sum over tiles (A dy A') * (B' d
// B)] G.
//
// A and G evaluate polynomials at 0, a, -a, b, -b and infinity. B' holds the numerators of
// Lagrange's basis for those points, and G its denominators. With a b near 1, the rounding errors
// are several times smaller than with the usual 1 and 2.
#pragma once

#include <array>

#include "common/simd.h"

namespace cdk {
inline namespace CDK_ISA {
namespace winograd {

template <int kSize>
using Line = std::array<Vec, kSize>;

constexpr float a = 0.625f, b = 1.5f, aa = a * a, bb = b * b;
constexpr float kOverZero = 1 / (aa * bb);
constexpr float kOverA = 1 / (2 * aa * (aa - bb)), kOverB = 1 / (2 * bb * (bb - aa));

// B' d
CDK_INLINE Line<6> from_patch(const Line<6>& d) {
  const Vec even_a = d[4] - bb * d[2], odd_a = d[3] - bb * d[1];
  const Vec even_b = d[4] - aa * d[2], odd_b = d[3] - aa * d[1];
  return {aa * bb * d[0] + (d[4] - (aa + bb) * d[2]),
          even_a + a * odd_a,
          even_a - a * odd_a,
          even_b + b * odd_b,
          even_b - b * odd_b,
          aa * bb * d[1] + (d[5] - (aa + bb) * d[3])};
}

// G g
CDK_INLINE Line<6> from_filter(const Line<3>& g) {
  const Vec even_a = kOverA * (g[0] + aa * g[2]), even_b = kOverB * (g[0] + bb * g[2]);
  return {kOverZero * g[0],           even_a + kOverA * a * g[1], even_a - kOverA * a * g[1],
          even_b + kOverB * b * g[1], even_b - kOverB * b * g[1], g[2]};
}

// G g without its denominators, which a caller can apply once to a sum of many products.
constexpr float kOver[6] = {kOverZero, kOverA, kOverA, kOverB, kOverB, 1};

CDK_INLINE Line<6> at_points(const Line<3>& g) {
  const Vec even_a = g[0] + aa * g[2], even_b = g[0] + bb * g[2];
  return {g[0], even_a + a * g[1], even_a - a * g[1], even_b + b * g[1], even_b - b * g[1], g[2]};
}

// G' m
CDK_INLINE Line<3> to_filter(const Line<6>& m) {
  const Vec sum_a = m[1] + m[2], sum_b = m[3] + m[4];
  return {kOverZero * m[0] + kOverA * sum_a + kOverB * sum_b,
          kOverA * a * (m[1] - m[2]) + kOverB * b * (m[3] - m[4]),
          m[5] + kOverA * aa * sum_a + kOverB * bb * sum_b};
}

// A y
CDK_INLINE Line<6> from_tile(const Line<4>& y) {
  const Vec even_a = y[0] + aa * y[2], odd_a = y[1] + aa * y[3];
  const Vec even_b = y[0] + bb * y[2], odd_b = y[1] + bb * y[3];
  return {y[0], even_a + a * odd_a, even_a - a * odd_a, even_b + b * odd_b, even_b - b * odd_b,
          y[3]};
}

// A' m
CDK_INLINE Line<4> to_tile(const Line<6>& m) {
  const Vec sum_a = m[1] + m[2], gap_a = m[1] - m[2], sum_b = m[3] + m[4], gap_b = m[3] - m[4];
  return {m[0] + sum_a + sum_b, a * gap_a + b * gap_b, aa * sum_a + bb * sum_b,
          m[5] + aa * a * gap_a + bb * b * gap_b};
}

// Applies a transform down the columns of a square, and then along its rows. read(cell) and
// write(cell, value) count cells row by row.
template <size_t kFrom, size_t kTo, class Read, class Write>
CDK_INLINE void transform_square(std::array<Vec, kTo> (&transform)(const std::array<Vec, kFrom>&),
                                 const Read& read, const Write& write) {
  Line<kFrom> half[kTo];
#pragma GCC unroll 6
  for (size_t column = 0; column < kFrom; ++column) {
    Line<kFrom> line;
#pragma GCC unroll 6
    for (size_t row = 0; row < kFrom; ++row) line[row] = read(row * kFrom + column);
    const Line<kTo> result = transform(line);
#pragma GCC unroll 6
    for (size_t row = 0; row < kTo; ++row) half[row][column] = result[row];
  }
#pragma GCC unroll 6
  for (size_t row = 0; row < kTo; ++row) {
    const Line<kTo> result = transform(half[row]);
#pragma GCC unroll 6
    for (size_t column = 0; column < kTo; ++column) write(row * kTo + column, result[column]);
  }
}

}  // namespace winograd
}  // namespace CDK_ISA
}  // namespace cdk
