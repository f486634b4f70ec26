// Each channel has a filter of its own, so a vector runs across the channels of one pixel. A thread
// keeps the last few lines of the input in cache, padded with zeros, and its loops test no border.
#include "conv/epilogue.h"

namespace cdk {
namespace {

constexpr int kPixels = 4;  // that share a load of the filter

// An input's lines, as a convolution meets them. With a `spread` above 1, that many places lie
// between neighbouring pixels, which turns a strided convolution's adjoint into a plain one.
class Lines {
 public:
  Lines(const Geometry& g, const float* map, int64_t spread)
      : pitch(round_up(g.in.channels, kLanes) + (g.in.channels % 256 ? 0 : kLanes)),
        g_(g),
        map_(map),
        spread_(spread),
        width_((round_up(g.out.width, kPixels) - 1) * g.stride + g.kernel),
        held_(g.kernel, -1),
        data_(g.kernel * width_ * pitch) {
    std::fill_n(data_.data(), g.kernel * width_ * pitch, 0.0f);
  }

  // The line under row `tap` of the filter for an output line, or null where that is all zeros.
  CDK_LOOP const float* under(int64_t out_line, int64_t tap) {
    const int64_t place = out_line % g_.out.height * g_.stride + tap - g_.padding;
    if (place < 0 || place % spread_ || place / spread_ >= g_.in.height) return nullptr;
    const int64_t line = out_line / g_.out.height * g_.in.height + place / spread_;
    float* const slot = data_.data() + line % g_.kernel * width_ * pitch;
    if (std::exchange(held_[line % g_.kernel], line) == line) return slot;
    const float* from = map_ + line * g_.in.width * g_.in.channels;
    for (int64_t x = 0; x < g_.in.width && x * spread_ + g_.padding < width_;
         ++x, from += g_.in.channels) {
      float* const to = slot + (x * spread_ + g_.padding) * pitch;
      for_each_vector(g_.in.channels,
                      [&](int64_t c, auto lanes) { store(to + c, load_ahead(from + c, lanes)); });
    }
    return slot;
  }

  const int64_t pitch;  // from one pixel to the next

 private:
  const Geometry g_;
  const float* const map_;
  const int64_t spread_, width_;
  std::vector<int64_t> held_;
  const Floats data_;
};

// Calls f with the kernel's side and the stride as constants, so that loops over them unroll.
template <class F>
void with_window(const Geometry& g, const F& f) {
  const auto with_side = [&](auto stride) {
    if (g.kernel == 3) return f(std::integral_constant<int, 3>{}, stride);
    if (g.kernel == 5) return f(std::integral_constant<int, 5>{}, stride);
    f(std::integral_constant<int, 7>{}, stride);
  };
  g.stride == 1 ? with_side(std::integral_constant<int, 1>{})
                : with_side(std::integral_constant<int, 2>{});
}

// Calls f(pixel, tap, value) for kPixels outputs and one row of the filter, and loads each value
// once.
template <int kSide, int kStride, class F>
CDK_INLINE void for_each_term(const float* first, int64_t pitch, const F& f) {
#pragma GCC unroll 16
  for (int place = 0; place < (kPixels - 1) * kStride + kSide; ++place) {
    const Vec value = load(first + place * pitch);
#pragma GCC unroll 4
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      if (const int tap = place - pixel * kStride; 0 <= tap && tap < kSide) f(pixel, tap, value);
    }
  }
}

template <int kSide, int kStride>
CDK_LOOP void convolve_line(const Planes& out, const float* const* lines, int64_t pitch,
                            const float* filters, float* to) {
  const int64_t channels = out.channels, width = out.width;
  for (int64_t x = 0; x < width; x += kPixels) {
    for_each_vector(channels, [&](int64_t c, auto lanes) {
      Vec sums[kPixels] = {};
      for (int row = 0; row < kSide; ++row) {
        if (!lines[row]) continue;
        Vec taps[kSide];
        for (int tap = 0; tap < kSide; ++tap)
          taps[tap] = load(filters + (row * kSide + tap) * channels + c, lanes);
        for_each_term<kSide, kStride>(
            lines[row] + x * kStride * pitch + c, pitch,
            [&](int pixel, int tap, Vec value) { sums[pixel] += value * taps[tap]; });
      }
#pragma GCC unroll 4
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        if (x + pixel >= width) break;
        __builtin_prefetch(to + (x + pixel + 2 * kPixels) * channels + c, 1, 2);
        store(to + (x + pixel) * channels + c, sums[pixel], lanes);
      }
    });
  }
}

// Adds one output line's share of the gradient of one row of the filters, [kSide, pitch].
template <int kSide, int kStride>
CDK_LOOP void sum_line(const Planes& out, const float* line, int64_t pitch, const float* upstream,
                       float* totals) {
  const int64_t channels = out.channels, width = out.width;
  for_each_vector(channels, [&](int64_t c, auto lanes) {
    TileSums<2, kSide> tile;
    auto& sums = tile.values;
    for (int64_t x = 0; x < width; x += kPixels) {
      Vec grads[kPixels];
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        grads[pixel] =
            x + pixel < width ? load(upstream + (x + pixel) * channels + c, lanes) : Vec{};
        __builtin_prefetch(upstream + (width + x + pixel) * channels + c, 0, 2);
      }
      for_each_term<kSide, kStride>(
          line + x * kStride * pitch + c, pitch,
          [&](int pixel, int tap, Vec value) { sums[pixel % 2][tap] += value * grads[pixel]; });
    }
    for (int tap = 0; tap < kSide; ++tap) {
      store(totals + tap * pitch + c,
            load(totals + tap * pitch + c) + (sums[0][tap] + sums[1][tap]));
    }
  });
}

int64_t jobs_for(const Geometry& g) {
  return std::min(threads_for(16 * g.out.pixels() * g.out.channels), g.out.rows * g.out.height);
}

void convolve(const Convolution<Algorithm::depthwise>& p, int64_t spread) {
  const Geometry& g = p.geometry;
  const int64_t jobs = jobs_for(g), channels = g.out.channels, width = g.out.width;
  float* const map = static_cast<float*>(p.out);
  std::vector<Moments> gathered(jobs, Moments(p.moments ? channels : 0));
  for_each_job(jobs, [&](int64_t job) {
    Lines input(g, static_cast<const float*>(p.x), spread);
    const Range own = share(job, jobs, g.out.rows * g.out.height);
    for (int64_t line = own.first, counted = line * width; line < own.last(); ++line) {
      with_window(g, [&](auto side, auto stride) {
        const float* lines[side];
        for (int row = 0; row < side; ++row) lines[row] = input.under(line, row);
        convolve_line<side, stride>(g.out, lines, input.pitch, static_cast<const float*>(p.filters),
                                    map + line * width * channels);
      });
      if (!is_empty(p.epilogue))
        apply(p.epilogue, map, channels, {line * width, width}, {0, channels});
      const int64_t waiting = (line + 1) * width - counted;
      if (p.moments && (waiting >= 32 || line + 1 == own.last())) {
        gathered[job].add(map, {counted, waiting}, {0, channels});
        counted += waiting;
      }
    }
  });
  if (p.moments) Moments::finish(gathered, p.moments);
}

}  // namespace

template <>
template <Isa>
void Convolution<Algorithm::depthwise>::run() const {
  convolve(*this, 1);
}

template <>
template <Isa>
void InputGradient<Algorithm::depthwise>::run() const {
  const Geometry& g = geometry;
  const int64_t taps = g.kernel * g.kernel, channels = g.in.channels;
  const Floats turned(taps * channels);
  for (int64_t tap = 0; tap < taps; ++tap) {
    copy(static_cast<const float*>(filters) + (taps - 1 - tap) * channels, channels,
         turned.data() + tap * channels);
  }
  const Geometry backward{g.out, g.in, g.kernel, 1, g.kernel - 1 - g.padding, g.dtype};
  convolve({backward, upstream, turned.data(), {}, out, nullptr}, g.stride);
}

// Sums stay in float32 for 64 lines at most.
template <>
template <Isa>
void FilterGradient<Algorithm::depthwise>::run() const {
  const Geometry& g = geometry;
  const int64_t jobs = jobs_for(g), taps = g.kernel * g.kernel, channels = g.in.channels;
  const PartialSums partials(out, taps * channels, jobs);
  for_each_job(jobs, [&](int64_t job) {
    Lines input(g, static_cast<const float*>(x), 1);
    std::vector<float> recent(taps * input.pitch);
    std::vector<double> totals(recent.size());
    const Range own = share(job, jobs, g.out.rows * g.out.height);
    for (int64_t line = own.first; line < own.last(); ++line) {
      const float* const grads =
          static_cast<const float*>(upstream) + line * g.out.width * channels;
      for (int64_t row = 0; row < g.kernel; ++row) {
        const float* const values = input.under(line, row);
        with_window(g, [&](auto side, auto stride) {
          if (values)
            sum_line<side, stride>(g.out, values, input.pitch, grads,
                                   &recent[row * side * input.pitch]);
        });
      }
      if (line % 64 == 63 || line + 1 == own.last()) {
        for (size_t i = 0; i < recent.size(); ++i) totals[i] += std::exchange(recent[i], 0.0f);
      }
    }
    for (int64_t tap = 0; tap < taps; ++tap) {
      std::copy_n(&totals[tap * input.pitch], channels, partials.at(job) + tap * channels);
    }
  });
  partials.finish();
}

template void Convolution<Algorithm::depthwise>::run<kIsa>() const;
template void InputGradient<Algorithm::depthwise>::run<kIsa>() const;
template void FilterGradient<Algorithm::depthwise>::run<kIsa>() const;

}  // namespace cdk
