// The gradient of the filters of a convolution as a product: [taps x inputs, pixels] times
// [pixels, outputs], or its transpose.
#include "conv/patches.h"
#include "conv/sparse_product.h"

namespace cdk {
namespace {

constexpr int64_t kPixels = kSparseTerms;  // the depth of one product
// The rectangle of the gradient that one job sums. Each side's copy serves the whole other side.
constexpr int64_t kMostRows = 256, kMostColumns = 512;

// Some values of each of a few pixels.
struct Matrix {
  const float* data;
  int64_t stride;
};

// One side of the product: a map's channels, or unless it is pointwise the terms of its patches.
class Operand {
 public:
  Operand(const Geometry& g, const void* map)
      : g_(g),
        map_(static_cast<const float*>(map)),
        patches_(is_pointwise(g) ? 0 : kPixels * padded(kMostColumns)) {
    // Idle lanes must not be subnormal.
    if (!is_pointwise(g)) std::fill_n(patches_.data(), kPixels * padded(kMostColumns), 0.0f);
  }

  Matrix at(Range pixels, Range terms) const {
    if (is_pointwise(g_))
      return {map_ + pixels.first * g_.in.channels + terms.first, g_.in.channels};
    gather(g_, map_, pixels, terms, patches_.data(), padded(terms.count));
    return {patches_.data(), padded(terms.count)};
  }

  // Notes what `fetch` will request, and gives the count of its cache lines.
  int64_t expect(Range pixels, Range terms) {
    upcoming_ = map_ + pixels.first * g_.in.channels + terms.first;
    width_ = terms.count, column_ = 0;
    return lines_ = is_pointwise(g_) ? pixels.count * ceil_div(width_, kLine) : 0;
  }

  CDK_INLINE void fetch(int64_t count) {
    for (; count > 0 && lines_ > 0; --count, --lines_) {
      request(upcoming_ + column_);
      if ((column_ += kLine) >= width_) column_ = 0, upcoming_ += g_.in.channels;
    }
  }

 private:
  const Geometry g_;
  const float *const map_, *upcoming_;
  int64_t width_, column_, lines_;
  const Floats patches_;
};

// While some pixels are summed, each tile requests its share of those that follow.
struct NextPixels : NoExtras {
  CDK_INLINE void before(const Product&, const auto&) const {
    left.fetch(of_left), right.fetch(of_right);
  }

  Operand &left, &right;
  int64_t of_left, of_right;
};

// The last vector's idle lanes are zeros.
CDK_LOOP Matrix copied(Matrix from, int64_t rows, int64_t columns, float* to, int64_t stride) {
  for (int64_t row = 0; row < rows; ++row) {
    const float* const source = from.data + row * from.stride;
    float* const target = to + row * stride;
    if (columns == kLine) {  // one line of a strip, for which a loop's tests would show
      for (int i = 0; i < kLine; i += kLanes) store(target + i, load(source + i));
    } else {
      for_each_vector(columns,
                      [&](int64_t i, auto lanes) { store(target + i, load(source + i, lanes)); });
    }
  }
  return {to, stride};
}

// The rows of a wide map share their cache sets, and those of a ragged one end within a vector.
bool serves_in_place(Matrix m) { return m.stride % kLanes == 0 && m.stride % 128 != 0; }

// Sums one rectangle of the gradient at a time. Its columns go in panels, each of which comes into
// the first-level cache just before every row meets it.
class RectangleSummer {
 public:
  // With a `sparse_panel` other than 0, it skips the zeros of the left side.
  RectangleSummer(const Geometry& of_left, const void* left, const Geometry& of_right,
                  const void* right, int64_t sparse_panel)
      : is_sparse_(sparse_panel > 0),
        panel_(is_sparse_ ? sparse_panel : kTileColumns),
        left_(of_left, left),
        right_(of_right, right),
        right_copy_(kPixels * panel_),
        sums_(kMostRows * round_up(kMostColumns, panel_)) {}

  // Calls write(sums, columns) for each finished panel.
  void run(Range rows, Range columns, Range all, const auto& write) {
    const int64_t panels = ceil_div(columns.count, panel_);
    const int64_t tiles = panels * (is_sparse_ ? rows.count : ceil_div(rows.count, kTileRows));
    for (int64_t done = 0; done < all.count; done += kPixels) {
      const Range pixels{all.first + done, std::min(kPixels, all.count - done)};
      const Range next{pixels.last(), std::min(kPixels, all.last() - pixels.last())};
      NextPixels extras{{},
                        left_,
                        right_,
                        ceil_div(left_.expect(next, rows), tiles),
                        ceil_div(right_.expect(next, columns), tiles)};
      Product p{.rows = rows.count,
                .depth = pixels.count,
                .out = sums_.data(),
                .out_stride = panel_,
                .start_stride = panel_};
      take_left(p, left_.at(pixels, rows));
      const Matrix right = right_.at(pixels, columns);
      for (int64_t index = 0; index < panels; ++index, p.out += rows.count * panel_) {
        const Range panel = share(index, panels, columns.count, std::min(kLine, panel_));
        p.width = panel.count, p.start = done ? p.out : nullptr;
        add_panel(p, {right.data + panel.first, right.stride}, extras);
        if (next.count == 0)
          write(Matrix{p.out, panel_}, Range{columns.first + panel.first, panel.count});
      }
    }
  }

 private:
  // A sparse product wants each row's terms side by side. A dense one takes them as they are
  // stored.
  void take_left(Product& p, Matrix left) {
    float* const own = left_copy_.data();
    if (is_sparse_) {
      for (int64_t first = 0; first < p.depth; first += kLine) {
        transpose_block(left.data + first * left.stride, left.stride,
                        std::min(kLine, p.depth - first), p.rows, own + first, kPixels);
      }
      p.left = own, p.left_stride = kPixels;
      return find_nonzeros(p, nonzeros_);
    }
    if (!serves_in_place(left)) left = copied(left, p.depth, p.rows, own, padded(p.rows));
    p.left = left.data, p.left_stride = left.stride;
  }

  void add_panel(Product& p, Matrix right, NextPixels& extras) {
    float* const own = right_copy_.data();
    if (is_sparse_) {
      for (int64_t first = 0; first < p.width; first += kLine) {
        copied({right.data + first, right.stride}, p.depth, std::min(kLine, p.width - first),
               own + first * kPixels, kLine);
      }
      p.right = own, p.right_stride = kPixels * kLine;
      return multiply_sparse(p, panel_, nonzeros_, AllLanes{}, extras);
    }
    if (!serves_in_place(right)) right = copied(right, p.depth, p.width, own, panel_);
    p.right = right.data, p.right_stride = right.stride;
    multiply_panel<Form::turned>(p, AllLanes{}, extras);
  }

  const bool is_sparse_;
  const int64_t panel_;
  Operand left_, right_;
  const Floats left_copy_{kPixels * padded(kMostRows)}, right_copy_, sums_;
  Nonzeros nonzeros_[kMostRows];
};

// The parts into which to cut the pixels, so that the slowest thread has least to do. To write a
// part's sums, and add them to the others', takes about as long as to sum 128 pixels.
int64_t best_parts(int64_t pixels, int64_t rectangles, int64_t threads) {
  const auto cost = [&](int64_t parts) {
    return ceil_div(rectangles * parts, threads) * (ceil_div(pixels, parts) + 128);
  };
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min(threads, pixels); ++parts) {
    if (cost(parts) < cost(best)) best = parts;
  }
  return best;
}

}  // namespace

// A job sums one rectangle of the gradient over some of the pixels.
template <>
template <Isa>
void FilterGradient<Algorithm::direct>::run() const {
  const Geometry& g = geometry;
  const Geometry pointwise{g.out, g.out, 1, 1, 0, g.dtype};
  const int64_t depth = depth_of(g), outputs = g.out.channels;
  // With few rows, a sparse product would not earn the copy of its right side.
  const bool is_sparse =
      g.skips_zeros && g.out.pixels() >= 16 && depth >= 32 &&
      gains_by_skipping(static_cast<const float*>(x), g.in.pixels() * g.in.channels, outputs);
  // Vectors run along the outputs where terms are skipped, or would leave more of their lanes idle.
  const auto used = [](int64_t count) {
    return count / double(round_up(count, count > kTileColumns ? kTileColumns / 2 : kTileColumns));
  };
  const bool is_turned = is_sparse || used(outputs) > 1.05 * used(depth);
  const int64_t height = is_turned ? depth : outputs, width = is_turned ? outputs : depth;
  const int64_t down = ceil_div(height, kMostRows), across = ceil_div(width, kMostColumns);
  const int64_t rectangles = down * across, threads = threads_for(g.out.pixels() * depth * outputs);
  const int64_t parts = best_parts(g.out.pixels(), rectangles, threads);
  const PartialSums partials(out, outputs * depth, parts);
  parallel_for(rectangles * parts, kMostRows * kMostColumns, [&](int64_t begin, int64_t end) {
    RectangleSummer summer = is_turned ? RectangleSummer(g, x, pointwise, upstream,
                                                         is_sparse ? sparse_panel(outputs) : 0)
                                       : RectangleSummer(pointwise, upstream, g, x, 0);
    for (int64_t job = begin; job < end; ++job) {
      const Range columns = share(job % across, across, width, kLine);
      const Range rows = share(job / across % down, down, height, kLine);
      float* const gradient = partials.at(job / rectangles);
      const auto write = [&](Matrix sums, Range panel) {
        if (is_turned)
          return transpose_block(sums.data, sums.stride, rows.count, panel.count,
                                 gradient + panel.first * depth + rows.first, depth);
        for (int64_t row = 0; row < rows.count; ++row)
          copy(sums.data + row * sums.stride, panel.count,
               gradient + (rows.first + row) * depth + panel.first);
      };
      summer.run(rows, columns, share(job / rectangles, parts, g.out.pixels()), write);
    }
  });
  partials.finish();
}

template void FilterGradient<Algorithm::direct>::run<kIsa>() const;

}  // namespace cdk
