// Groups too narrow for a matrix product, down to the single channels of a depthwise layer. A
// vector runs across the channels of one pixel. The loops read the map where it is, and skip the
// places that are padding.
#include "conv/groups.h"
#include "conv/moments.h"

namespace cdk {
namespace {

constexpr int kPixels = 4;  // that share a load of the filter

// The places of an input line that lie under kPixels outputs.
struct Run {
  int64_t first;     // the first pixel among them
  uint32_t present;  // bit k is set if place k has a pixel
};

// An input, as a convolution meets it. With a `spread` of 2, an empty place lies between
// neighbouring pixels, which turns a strided convolution's adjoint into a plain one.
class Input {
 public:
  Input(const Geometry& g, const void* map, int64_t spread)
      : g_(g), map_(static_cast<const float*>(map)), spread_(spread) {
    for (int64_t x = 0; x < g.out.width; x += kPixels) {
      Run& run = runs.emplace_back();
      for (int64_t place = 0; place < (kPixels - 1) * g.stride + g.kernel; ++place) {
        const int64_t pixel = pixel_at(x, place, g.in.width);
        if (pixel < 0) continue;
        if (!run.present) run.first = pixel;
        run.present |= 1u << place;
      }
    }
  }

  // The lines under the filter's rows for an output line, or null where one is all zeros.
  template <int kSide>
  std::array<const float*, kSide> under(int64_t out_line) const {
    std::array<const float*, kSide> lines;
    for (int row = 0; row < kSide; ++row) {
      const int64_t y = pixel_at(out_line % g_.out.height, row, g_.in.height);
      lines[row] = y < 0 ? nullptr : line_at(out_line, y);
    }
    return lines;
  }

  // What the next output line will add to those, in so many requests for each run and vector.
  Upcoming after(int64_t out_line, int64_t requests) const {
    const int64_t place = out_line % g_.out.height * g_.stride + g_.kernel - g_.padding;
    return {line_at(out_line, place / spread_), g_.stride * g_.in.width * g_.in.channels,
            requests * std::ssize(runs) * ceil_div(g_.in.channels, kLanes)};
  }

  std::vector<Run> runs;  // along a line

 private:
  const float* line_at(int64_t out_line, int64_t y) const {
    return map_ + (out_line / g_.out.height * g_.in.height + y) * g_.in.width * g_.in.channels;
  }

  // In one direction, the pixel under an output's tap, or -1.
  int64_t pixel_at(int64_t output, int64_t tap, int64_t count) const {
    const int64_t place = output * g_.stride + tap - g_.padding,
                  pixel = spread_ == 2 ? place / 2 : place;
    return place >= 0 && pixel * spread_ == place && pixel < count ? pixel : -1;
  }

  const Geometry g_;
  const float* const map_;
  const int64_t spread_;
};

template <int kSide = 1>
void with_odd_side(int64_t side, const auto& f) {
  if (side == kSide) return f(std::integral_constant<int, kSide>{});
  if constexpr (kSide < kWidestDepthwise) with_odd_side<kSide + 2>(side, f);
}

// Calls f with the kernel's side and the stride as constants, so that loops over them unroll, and
// with the kind of groups.
template <class F>
void with_window(const Geometry& g, const F& f) {
  const auto with_side = [&](auto stride) {
    constexpr std::integral_constant<int, 3> three;
    const int width = g.in.channels / g.groups;
    if (width == kLanes) return f(three, stride, WholeVectors{});
    if (width > 1) return f(three, stride, NarrowGroups{width});
    with_odd_side(g.kernel, [&](auto side) { f(side, stride, SingleChannels{}); });
  };
  g.stride == 1 ? with_side(std::integral_constant<int, 1>{})
                : with_side(std::integral_constant<int, 2>{});
}

// Calls f(pixel, tap, value) for a run and one row of the filter, and loads each value once.
template <int kSide, int kStride, class F>
CDK_INLINE void for_each_term(const float* at, uint32_t present, int64_t pitch, const auto& read,
                              const F& f) {
#pragma GCC unroll 32
  for (int place = 0; place < (kPixels - 1) * kStride + kSide; ++place) {
    if (!__builtin_expect(present >> place & 1, 1)) continue;
    const Vec value = read(at);
    at += pitch;
#pragma GCC unroll 4
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      if (const int tap = place - pixel * kStride; 0 <= tap && tap < kSide) f(pixel, tap, value);
    }
  }
}

// Applies the epilogue too, which must be a clamp. Its residual starts with this line.
template <int kSide, int kStride, class Groups>
CDK_LOOP void convolve_line(const Planes& out, const Input& input, const Groups groups,
                            int64_t line, const float* filters, const Epilogue e, float* to) {
  const int64_t channels = out.channels, width = out.width;
  const auto lines = input.under<kSide>(line);
  constexpr int kRequests = kPixels * kStride * kStride;
  Upcoming next = input.after(line, kRequests);
  const float* const residual = static_cast<const float*>(e.residual);
  const Clamp clamp(e.activation);
  // A group's even and odd members are summed apart, since four sums would wait for each other.
  constexpr int kChains = std::is_same_v<Groups, SingleChannels> ? 1 : 2;
  for (int64_t x = 0; x < width; x += kPixels) {
    const Run run = input.runs[x / kPixels];
    for_each_vector(channels, [&](int64_t c, auto lanes) {
      for (int k = 0; k < kRequests; ++k) next.advance();
      const int64_t tap_stride = groups.width * kStrip;
      const float* const strip = filters + c / kStrip * kSide * kSide * tap_stride + c % kStrip;
      TileSums<kChains, kPixels> sums;
      for (int row = 0; row < kSide; ++row) {
        if (!lines[row]) continue;
        for (int first = 0; first < groups.width; first += kChains) {
#pragma GCC unroll 2
          for (int chain = 0; chain < kChains; ++chain) {
            const int member = first + chain;
            Vec taps[kSide];
            for (int tap = 0; tap < kSide; ++tap)
              taps[tap] = load(strip + (row * kSide + tap) * tap_stride + member * kStrip);
            for_each_term<kSide, kStride>(lines[row] + run.first * channels + c, run.present,
                                          channels, groups.reader(member, lanes),
                                          [&](int pixel, int tap, Vec value) {
                                            sums.values[chain][pixel] += value * taps[tap];
                                          });
          }
        }
      }
      const Vec scale = e.scale ? load(e.scale + c, lanes) : broadcast(1);
      const Vec shift = e.shift ? load(e.shift + c, lanes) : Vec{};
#pragma GCC unroll 4
      for (int pixel = 0; pixel < kPixels; ++pixel) {
        if (x + pixel >= width) break;
        const int64_t at = (x + pixel) * channels + c;
        request(to + at + 2 * kPixels * channels);
        Vec y = sums.values[0][pixel];
        if constexpr (kChains == 2) y += sums.values[1][pixel];
        y = y * scale + shift;
        if (residual) y += load(residual + at, lanes);
        store(to + at, clamp(y), lanes);
      }
    });
  }
}

// Adds one output line's share of the filters' gradient, [vectors, members, kSide, kSide, kLanes].
//
// Each member of a group reads the same vector of every pixel. Those are often a power of two apart
// and would evict each other, so they are first copied side by side, into `staged`.
template <int kSide, int kStride, class Groups>
CDK_LOOP void sum_line(const Geometry& g, const Input& input, const Groups groups, int64_t line,
                       const float* upstream, float* staged, float* totals) {
  // All rows of the filter at once, if their sums fit the registers.
  constexpr int kRows = kSide * kSide + kPixels < (kLanes == 16 ? 32 : 16) ? kSide : 1;
  constexpr bool kStages = !std::is_same_v<Groups, SingleChannels>;
  constexpr int kRequests =
      ceil_div(kPixels * kStride * kStride * kRows, kSide * (kStages ? 2 : 1));
  const int64_t channels = g.out.channels, width = g.out.width, pitch = kStages ? kLanes : channels;
  const auto lines = input.under<kSide>(line);
  Upcoming next = input.after(line, kRequests * kSide / kRows * groups.width);
  Upcoming next_grads(
      upstream + width * channels, width * channels,
      kSide / kRows * groups.width * round_up(width, kPixels) * ceil_div(channels, kLanes));
  for_each_vector(channels, [&](int64_t c, auto lanes) {
    const auto vectors_of = [&](const float* pixels, int64_t count, int place) -> const float* {
      if (!kStages || !pixels) return pixels ? pixels + c : nullptr;
      float* const copy = staged + place * std::max(g.in.width, width) * kLanes;
      for (int64_t x = 0; x < count; ++x)
        store(copy + x * kLanes, load(pixels + x * channels + c, lanes));
      return copy;
    };
    std::array<const float*, kSide> values;
    for (int row = 0; row < kSide; ++row) values[row] = vectors_of(lines[row], g.in.width, row);
    const float* const gradients = vectors_of(upstream, width, kSide);
    for (int member = 0; member < groups.width; ++member) {
      const auto read = groups.reader(member, lanes);
      float* const own = totals + (c * groups.width + member * kLanes) * kSide * kSide;
      for (int first = 0; first < kSide; first += kRows) {
        TileSums<kRows, kSide> sums;
        // A short run takes no product beyond its end, since zero times infinity would be NaN.
        const auto add_run = [&](int64_t x, auto pixels) {
          for (int k = 0; k < kRequests; ++k) next.advance();
          Vec grads[kPixels];
          for (int pixel = 0; pixel < kPixels; ++pixel) {
            grads[pixel] = pixel < pixels ? load(gradients + (x + pixel) * pitch, lanes) : Vec{};
            next_grads.advance();
          }
          const Run run = input.runs[x / kPixels];
#pragma GCC unroll 5
          for (int row = 0; row < kRows; ++row) {
            if (!values[first + row]) continue;
            const auto add_term = [&](int pixel, int tap, Vec value) {
              if (pixel < pixels) sums.values[row][tap] += value * grads[pixel];
            };
            const float* const at = values[first + row] + run.first * pitch;
            for_each_term<kSide, kStride>(at, run.present, pitch, read, add_term);
          }
        };
        int64_t x = 0;
        for (; x + kPixels <= width; x += kPixels)
          add_run(x, std::integral_constant<int, kPixels>{});
        if (x < width) add_run(x, width - x);
        sums.for_each([&](Vec sum, int row, int tap) {
          float* const total = own + ((first + row) * kSide + tap) * kLanes;
          store(total, load(total) + sum);
        });
      }
    }
  });
}

int64_t jobs_for(const Geometry& g) {
  return std::min(threads_for(16 * g.out.pixels() * g.out.channels * g.in.channels / g.groups),
                  g.out.rows * g.out.height);
}

void convolve(const Convolution<Algorithm::grouped>& p, int64_t spread) {
  const Geometry& g = p.geometry;
  const int64_t jobs = jobs_for(g), channels = g.out.channels, width = g.out.width;
  float* const map = static_cast<float*>(p.out);
  std::vector<Moments> gathered(jobs, Moments(p.moments ? channels : 0));
  const Input input(g, p.x, spread);
  const bool is_joined = is_clamp(p.epilogue.activation);
  for_each_job(jobs, [&](int64_t job) {
    const Range own = share(job, jobs, g.out.rows * g.out.height);
    for (int64_t line = own.first, counted = line * width; line < own.last(); ++line) {
      const Epilogue joined =
          is_joined ? starting_at(p.epilogue, line * width * channels) : Epilogue{};
      with_window(g, [&](auto side, auto stride, auto groups) {
        convolve_line<side, stride>(g.out, input, groups, line,
                                    static_cast<const float*>(p.filters), joined,
                                    map + line * width * channels);
      });
      if (!is_joined) apply(p.epilogue, map, channels, {line * width, width}, {0, channels});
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
void Convolution<Algorithm::grouped>::run() const {
  convolve(*this, 1);
}

template <>
template <Isa>
void InputGradient<Algorithm::grouped>::run() const {
  const Geometry& g = geometry;
  const int64_t taps = g.kernel * g.kernel, strips = ceil_div(g.in.channels, kStrip);
  const int64_t width = g.in.channels / g.groups, tap_stride = width * kStrip;
  const Floats turned(strips * taps * tap_stride);
  for (int64_t first = 0; first < strips * taps; first += taps) {
    for (int64_t tap = 0; tap < taps; ++tap) {
      transpose_groups(static_cast<const float*>(filters) + (first + taps - 1 - tap) * tap_stride,
                       width, turned.data() + (first + tap) * tap_stride);
    }
  }
  Geometry backward{g.out, g.in, g.kernel, 1, g.kernel - 1 - g.padding, g.dtype};
  backward.groups = g.groups;
  convolve({backward, upstream, turned.data(), {}, out, nullptr}, g.stride);
}

// Sums stay in float32 for 64 lines at most.
template <>
template <Isa>
void FilterGradient<Algorithm::grouped>::run() const {
  const Geometry& g = geometry;
  const int64_t jobs = jobs_for(g), taps = g.kernel * g.kernel, channels = g.in.channels;
  const int64_t width = channels / g.groups;
  const PartialSums partials(out, taps * width * channels, jobs);
  const Input input(g, x, 1);
  for_each_job(jobs, [&](int64_t job) {
    std::vector<float> recent(taps * width * round_up(channels, kLanes));
    std::vector<double> totals(recent.size());
    const Floats staged((g.kernel + 1) * std::max(g.in.width, g.out.width) * kLanes);
    const Range own = share(job, jobs, g.out.rows * g.out.height);
    for (int64_t line = own.first; line < own.last(); ++line) {
      const float* const grads =
          static_cast<const float*>(upstream) + line * g.out.width * channels;
      with_window(g, [&](auto side, auto stride, auto groups) {
        sum_line<side, stride>(g, input, groups, line, grads, staged.data(), recent.data());
      });
      if (line % 64 == 63 || line + 1 == own.last()) {
        for (size_t i = 0; i < recent.size(); ++i) totals[i] += std::exchange(recent[i], 0.0f);
      }
    }
    float* to = partials.at(job);
    for (int64_t c = 0; c < channels; ++c) {
      const double* const own = &totals[c / kLanes * width * taps * kLanes + c % kLanes];
      for (int64_t tap = 0; tap < taps; ++tap) {
        for (int64_t member = 0; member < width; ++member)
          *to++ = own[(member * taps + tap) * kLanes];
      }
    }
  });
  partials.finish();
}

template void Convolution<Algorithm::grouped>::run<kIsa>() const;
template void InputGradient<Algorithm::grouped>::run<kIsa>() const;
template void FilterGradient<Algorithm::grouped>::run<kIsa>() const;

}  // namespace cdk
