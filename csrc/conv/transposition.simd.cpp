// Turns maps and filters from one memory format to the other. torch does that one value at a time.
#include "conv/epilogue.h"

namespace cdk {
namespace {

constexpr int64_t kSide = 64;  // a block's lines, in and out, fit the first-level cache

CDK_LOOP void transpose_block(const float* in, int64_t in_stride, int64_t rows, int64_t columns,
                              float* out, int64_t out_stride) {
  for_each_vector(columns, [&](int64_t column, auto width) {
    for_each_vector(rows, [&](int64_t row, auto height) {
      Square square;
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        square[i] = i < height ? load(in + (row + i) * in_stride + column, width) : Vec{};
      }
      square = transposed(square);
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        if (i < width) store(out + (column + i) * out_stride + row, square[i], height);
      }
    });
  });
}

}  // namespace

template <Isa>
void Transposition::run() const {
  const int64_t down = ceil_div(rows, kSide), across = ceil_div(columns, kSide);
  const int64_t cost = std::min(rows, kSide) * std::min(columns, kSide);
  parallel_for(matrices * down * across, cost, [&](int64_t begin, int64_t end) {
    for (int64_t index = begin; index < end; ++index) {
      // The shorter side varies fastest, so that its few streams each go forward.
      const int64_t matrix = index / (down * across), block = index % (down * across);
      const Range own_rows = part(down < across ? block % down : block / across, kSide, rows);
      const Range own_columns = part(down < across ? block / down : block % across, kSide, columns);
      transpose_block(in + matrix * matrix_stride + own_rows.first * row_stride + own_columns.first,
                      row_stride, own_rows.count, own_columns.count,
                      out + (matrix * columns + own_columns.first) * rows + own_rows.first, rows);
    }
  });
}

template void Transposition::run<kIsa>() const;

}  // namespace cdk
