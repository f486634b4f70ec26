// Turns maps and filters from one memory format to the other. torch does that one value at a time.
#include "conv/epilogue.h"

namespace cdk {
namespace {

constexpr int64_t kSide = 64;  // a block's lines, in and out, fit the first-level cache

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
