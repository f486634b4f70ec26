// For a batch of rows against a large `right`, which is read once, a square at a time. Each square
// is copied into the first-level cache, and the next one is fetched while all rows multiply it.
#include "common/product.h"
#include "matmul/params.h"

namespace cdk {
namespace {

constexpr int64_t kSide = 64;
constexpr int64_t kRowsPerPass = 512;  // their sums stay in the second-level cache

// The square of `right` from a term and a column on, as memory holds it.
struct Panel {
  Panel(const Matmul& p, int64_t term, int64_t column)
      : terms(std::min(kSide, p.depth - term)),
        columns(std::min(kSide, p.width - column)),
        lines(p.is_transposed ? columns : terms),
        length(p.is_transposed ? terms : columns),
        stride(p.is_transposed ? p.depth : p.width),
        first(p.right + (p.is_transposed ? column * stride + term : term * stride + column)) {}

  // Writes kSide x kSide values, a line to each row, with zeros past the edges.
  void copy_to(float* out) const {
    if (lines < kSide || length < kSide) std::fill_n(out, kSide * kSide, 0.0f);
    for (int64_t line = 0; line < lines; ++line) {
      for_each_vector(length, [&](int64_t i, auto lanes) {
        store(out + line * kSide + i, load(first + line * stride + i, lanes));
      });
    }
  }

  void prefetch(int64_t from_line, int64_t to_line) const {
    for (int64_t line = from_line; line < std::min(to_line, lines); ++line) {
      for (int64_t i = 0; i < length; i += 16) __builtin_prefetch(first + line * stride + i, 0, 2);
    }
  }

  int64_t terms, columns, lines, length, stride;
  const float* first;
};

void transpose_in_place(float* square) {
  const auto write = [](float* first, const Square& rows) {
    for (int row = 0; row < kLanes; ++row) store(first + row * kSide, rows[row]);
  };
  for (int64_t i = 0; i < kSide; i += kLanes) {
    for (int64_t j = 0; j <= i; j += kLanes) {
      float *const below = square + i * kSide + j, *const above = square + j * kSide + i;
      const Square from_below = transposed(load_square(below, kSide));
      if (i != j) write(below, transposed(load_square(above, kSide)));
      write(above, from_below);
    }
  }
}

// Leaves `rows` x kSide results, from `column` on, in `sums`. `blocks` is `left` as [depth / kSide,
// rows, kSide].
__attribute__((noinline)) CDK_FLATTEN void multiply_strip(const Matmul& p, const float* blocks,
                                                          int64_t rows, int64_t column,
                                                          float* sums) {
  const int64_t lines_per_tile = ceil_div(kSide, ceil_div(rows, kTileRows));
  alignas(64) float square[kSide * kSide];
  std::fill_n(sums, rows * kSide, 0.0f);
  for (int64_t term = 0; term < p.depth; term += kSide) {
    const Panel panel(p, term, column);
    const Panel next(p, term + kSide < p.depth ? term + kSide : term, column);
    panel.copy_to(square);
    if (p.is_transposed) transpose_in_place(square);
    const Product product{.rows = rows,
                          .width = kSide,
                          .depth = panel.terms,
                          .left = {blocks + term * rows, kSide, 1},
                          .right = square,
                          .right_stride = kSide,
                          .out = sums,
                          .out_stride = kSide,
                          .start = sums,
                          .start_stride = kSide};
    // Unlike `multiply`, this loop knows its strides when it is compiled.
    for_each_block_or_pair<kTileRows>(rows, [&](int64_t row, auto tile_rows) {
      const int64_t line = row / kTileRows * lines_per_tile;
      next.prefetch(line, line + lines_per_tile);
      for (int64_t c = 0; c < kSide; c += kTileColumns)
        multiply_tile<tile_rows, kTileVectors>(product, row, c);
    });
  }
}

}  // namespace

template <Isa>
void Matmul::run() const {
  const Words storage(std::min(rows, kRowsPerPass) * round_up(depth, kSide));
  float* const blocks = reinterpret_cast<float*>(storage.data());
  for (int64_t done = 0; done < rows; done += kRowsPerPass) {
    const int64_t count = std::min(kRowsPerPass, rows - done);
    parallel_for(count, depth, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row) {
        for (int64_t term = 0; term < depth; term += kSide) {
          std::copy_n(left + (done + row) * depth + term, std::min(kSide, depth - term),
                      blocks + term * count + row * kSide);
        }
      }
    });
    parallel_for(ceil_div(width, kSide), count * depth, [&](int64_t begin, int64_t end) {
      const Words scratch(count * kSide);
      float* const sums = reinterpret_cast<float*>(scratch.data());
      for (int64_t column = begin * kSide; column < end * kSide; column += kSide) {
        multiply_strip(*this, blocks, count, column, sums);
        for (int64_t row = 0; row < count; ++row) {
          std::copy_n(sums + row * kSide, std::min(kSide, width - column),
                      out + (done + row) * width + column);
        }
      }
    });
  }
}

template void Matmul::run<kIsa>() const;

}  // namespace cdk
