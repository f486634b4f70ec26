// Note [Augmentation draws]
// An output's draws are those of Note [Philox draws] for row 0, keyed by that output's own seed.
//   u0 < flip mirrors it.
//   u1 and u2 place its window in the padded image: the column, then the row.
//   u3 < erase erases a box. Try t of 100 takes the four draws from u(4t + 4) on:
//     area A = (0.02 + 0.38 u) H W,  ratio r = 0.3 + (1 / 0.3 - 0.3) u,
//     h = round(sqrt(A r)),  w = round(sqrt(A / r)),  then the box's row and its column.
//   The first try with h < H and w < W is taken.
// One of n places is floor(n u). All of it is float64, so every back end finds the same integers.
#pragma once

#include "common/runtime.h"

namespace cdk {

constexpr int kEraseTries = 100;

struct AugmentImages {
  const uint8_t* images;  // [N, source_height, source_width, 3]
  int64_t source_height, source_width;
  const int64_t* rows;
  const int64_t* seeds;  // null for the central window, with no flip and no box
  // By output channel: out = pixel * scale + shift, and `fill` in an erased box.
  float scale[3], shift[3], fill[3];
  bool bgr;
  int64_t pad;
  double flip, erase;
  MapShape shape;  // of the output
  int64_t height, width;
  void* out;

  template <Isa>
  void run() const;
};

}  // namespace cdk
