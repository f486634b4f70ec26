// Turns maps and filters from one memory format to the other. torch does that one value at a time.
#include "conv/epilogue.h"

namespace cdk {
namespace {

constexpr int64_t kSide = 64;  // a block's lines, in and out, fit the first-level cache
constexpr int kColours = 3;

// For an image's colours, which would leave a square of vectors nearly empty. The compiler
// vectorises this.
CDK_LOOP void interleave(const float* __restrict in, int64_t stride, int64_t pixels,
                         float* __restrict out) {
  for (int64_t pixel = 0; pixel < pixels; ++pixel) {
    for (int colour = 0; colour < kColours; ++colour)
      out[pixel * kColours + colour] = in[colour * stride + pixel];
  }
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
      const float* const from =
          in + matrix * matrix_stride + own_rows.first * row_stride + own_columns.first;
      float* const to = out + (matrix * columns + own_columns.first) * rows + own_rows.first;
      rows == kColours
          ? interleave(from, row_stride, own_columns.count, to)
          : transpose_block(from, row_stride, own_rows.count, own_columns.count, to, rows);
    }
  });
}

template void Transposition::run<kIsa>() const;

}  // namespace cdk
