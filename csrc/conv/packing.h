// Puts filters into the strips that a product reads. See `Packing`.
#pragma once

#include "conv/epilogue.h"

namespace cdk {
inline namespace CDK_ISA {

// Writes some of the strips, from `out` on.
inline void pack_strips(const Packing& p, Range strips, float* out) {
  const float* const matrix = p.matrix;
  const int64_t depth = p.depth, columns = p.columns;
  const bool is_transposed = p.is_transposed;
  for (int64_t column = strips.first * kStrip; column < strips.last() * kStrip; column += kLanes) {
    float* const to = out + (column / kStrip - strips.first) * depth * kStrip + column % kStrip;
    const int present = std::clamp<int64_t>(columns - column, 0, kLanes);
    int64_t term = 0, place = 0;
    const auto next_line = [&, step = depth / p.runs] {
      float* const line = to + place * kStrip;
      if (place += step; place >= depth) place -= depth - 1;
      return line;
    };
    for (; present == kLanes && is_transposed && term + kLanes <= depth; term += kLanes) {
      const Square square = transposed(load_square(matrix + column * depth + term, depth));
      for (int i = 0; i < kLanes; ++i) store(next_line(), square[i]);
    }
    for (; present == kLanes && !is_transposed && term < depth; ++term) {
      __builtin_prefetch(matrix + (term + 16) * columns + column);
      store(next_line(), load(matrix + term * columns + column));
    }
    for (; term < depth; ++term) {
      float* const line = next_line();
      for (int i = 0; i < kLanes; ++i) {
        const int64_t at =
            is_transposed ? (column + i) * depth + term : term * columns + column + i;
        line[i] = i < present ? matrix[at] : 0;
      }
    }
  }
}

}  // namespace CDK_ISA
}  // namespace cdk
