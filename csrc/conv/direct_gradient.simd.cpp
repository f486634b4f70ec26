// The gradient of the filters of a convolution as a product: [outputs, pixels] times
// [pixels, taps x inputs].
#include <numeric>

#include "conv/patches.h"
#include "conv/sparse_product.h"

namespace cdk {
namespace {

// One side of the filters' gradient: some terms of the patches of a few pixels at a time.
class Operand {
 public:
  static constexpr int64_t kPixels = 64, kMostTerms = 256;

  Operand(const Geometry& g, const void* map) : g_(g), map_(static_cast<const float*>(map)) {
    std::fill_n(copy_.data(), kPixels * padded(kMostTerms),
                0.0f);  // idle lanes must not be subnormal
  }

  // A narrow map serves as it is. The rows of a wide one would share their cache sets.
  void read(Range pixels, Range terms) {
    const int64_t channels = g_.in.channels;
    if (is_pointwise(g_) && channels % kLanes == 0 && channels % 128 != 0) {
      data = map_ + pixels.first * channels + terms.first, stride = channels;
    } else {
      data = copy_.data(), stride = padded(kMostTerms);
      gather(g_, map_, pixels, terms, copy_.data(), stride);
    }
    width_ = terms.count, column_ = 0;
    upcoming_ = map_ + pixels.last() * channels + terms.first;
    lines_ = is_pointwise(g_) ? kPixels * ceil_div(width_, kLine) : 0;
  }

  int64_t lines() const { return lines_; }

  // Requests the next few lines of the pixels that follow.
  CDK_INLINE void fetch(int64_t count) {
    for (; count > 0 && lines_ > 0; --count, --lines_) {
      request(upcoming_ + column_);
      if ((column_ += kLine) >= width_) column_ = 0, upcoming_ += g_.in.channels;
    }
  }

  const float* data;
  int64_t stride;

 private:
  const Geometry g_;
  const float *const map_, *upcoming_;
  int64_t width_, column_, lines_;
  const Floats copy_{kPixels * padded(kMostTerms)};
};

// While some pixels are summed, each of `tiles` requests its share of those that follow.
struct NextPixels : NoExtras {
  NextPixels(Operand& left, Operand& right, int64_t tiles)
      : left(left),
        right(right),
        of_left(ceil_div(left.lines(), tiles)),
        of_right(ceil_div(right.lines(), tiles)) {}

  CDK_INLINE void before(const Product&, const auto&) const {
    left.fetch(of_left), right.fetch(of_right);
  }

  Operand &left, &right;
  int64_t of_left, of_right;
};

struct NextPixelsAndSums : NextPixels {
  using NextPixels::NextPixels;

  CDK_INLINE void before(const Product& p, const auto& sums) const {
    NextPixels::before(p, sums);
    sums.request_beside(p.out, p.out_stride);
  }
};

void add_dense(const Product& p, Operand& left, Operand& right) {
  const int64_t tiles = ceil_div(p.rows, kTileRows) * ceil_div(p.width, kTileColumns);
  multiply<Form::turned>(p, NextPixelsAndSums(left, right, tiles));
}

void add_sparse(Product p, Operand& left, Operand& right) {
  static_assert(Operand::kPixels == kSparseTerms);
  Nonzeros nonzeros[Operand::kMostTerms];
  find_nonzeros<Form::turned>(p, nonzeros);
  const int64_t width = p.width, panels = ceil_div(width, kSparseColumns);
  NextPixels extras(left, right, p.rows * panels);
  for (int64_t index = 0; index < panels; ++index) {
    p.width = share(index, panels, width, kLine).count;
    multiply_sparse<Form::turned>(p, nonzeros, AllLanes{}, extras);
    p.right += p.width, p.out += p.width, p.start += p.start ? p.width : 0;
  }
}

}  // namespace

// A job sums one square of the gradient, which stays in cache, over some of the pixels.
template <>
template <Isa>
void FilterGradient<Algorithm::direct>::run() const {
  constexpr int64_t kSide = Operand::kMostTerms, kPixels = Operand::kPixels;
  const Geometry& g = geometry;
  const Geometry pointwise{g.out, g.out, 1, 1, 0, g.dtype};
  const int64_t depth = depth_of(g), outputs = g.out.channels, stride = padded(kSide);
  const int64_t across = ceil_div(depth, kSide), down = ceil_div(outputs, kSide),
                squares = across * down;
  const int64_t threads = threads_for(g.out.pixels() * depth * outputs);
  const int64_t parts =
      std::min(squares >= 4 * threads ? 1 : threads / std::gcd(threads, squares), g.out.pixels());
  const bool is_sparse =
      g.skips_zeros && g.out.pixels() >= 16 &&
      gains_by_skipping(static_cast<const float*>(x), g.in.pixels() * g.in.channels, outputs);
  // Vectors run along the outputs where terms are skipped, or would leave more of their lanes idle.
  const auto used = [](int64_t count) {
    return count / double(round_up(count, count > kTileColumns ? kTileColumns / 2 : kTileColumns));
  };
  const bool is_turned = is_sparse || used(outputs) > 1.05 * used(depth);
  const PartialSums partials(out, outputs * depth, parts);
  parallel_for(squares * parts, kSide * kSide, [&](int64_t begin, int64_t end) {
    Operand patches(g, x), grads(pointwise, upstream);
    Operand &left = is_turned ? patches : grads, &right = is_turned ? grads : patches;
    const Floats sums(kSide * stride);
    for (int64_t job = begin; job < end; ++job) {
      const Range terms = share(job % across, across, depth, kLine),
                  own = share(job / across % down, down, outputs, kLine);
      const Range all = share(job / squares, parts, g.out.pixels());
      for (int64_t done = 0; done < all.count; done += kPixels) {
        const Range pixels{all.first + done, std::min(kPixels, all.count - done)};
        patches.read(pixels, terms);
        grads.read(pixels, own);
        const int64_t rows = is_turned ? terms.count : own.count,
                      width = is_turned ? own.count : terms.count;
        const Product p{
            rows,       width,        pixels.count, left.data, left.stride,
            right.data, right.stride, sums.data(),  stride,    done ? sums.data() : nullptr,
            stride};
        is_sparse ? add_sparse(p, left, right) : add_dense(p, left, right);
      }
      float* const corner = partials.at(job / squares) + own.first * depth + terms.first;
      if (is_turned) transpose_block(sums.data(), stride, terms.count, own.count, corner, depth);
      for (int64_t o = 0; !is_turned && o < own.count; ++o)
        copy(sums.data() + o * stride, terms.count, corner + o * depth);
    }
  });
  partials.finish();
}

template void FilterGradient<Algorithm::direct>::run<kIsa>() const;

}  // namespace cdk
