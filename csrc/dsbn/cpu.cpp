// Each direction gathers two sums per channel and then applies them, while the data is in cache.
#include <cmath>
#include <numeric>
#include <vector>

#include "common/activation.h"
#include "dsbn/params.h"
#include "dsbn/traversal.h"

namespace cdk {
namespace {

// Two float64 sums per channel, for each slice of each part.
class Sums {
 public:
  Sums(int64_t parts, int64_t slices, int64_t channels)
      : slices_(slices), channels_(channels), values_(parts * slices * 2 * channels) {}

  double* a(int64_t part, int64_t slice) {
    return values_.data() + (part * slices_ + slice) * 2 * channels_;
  }
  double* b(int64_t part, int64_t slice) { return a(part, slice) + channels_; }

 private:
  int64_t slices_, channels_;
  std::vector<double> values_;
};

// One part's rows of the per-channel tables.
struct Channels {
  Channels(const DsbnInput& in, int64_t part)
      : domain(part / in.groups),
        mean(in.moments + part * in.shape.channels),
        rstd(mean + in.parts() * in.shape.channels),
        scale(rstd + (rstd - mean)),
        bias(scale + (rstd - mean)),
        slope(bias + (rstd - mean)) {}

  int64_t domain;
  float *mean, *rstd, *scale, *bias, *slope;
};

// Backward finds the activation's input by evaluating this again, so both must round alike.
struct Affine {
  template <class Channel>
  CDK_INLINE Affine(const Channels& tables, const Channel& channel)
      : mean(channel(tables.mean)),
        scale(channel(tables.scale)),
        bias(channel(tables.bias)),
        slope(channel(tables.slope)) {}

  CDK_INLINE Vec operator()(Vec x) const { return (x - mean) * scale + bias; }

  Vec mean, scale, bias, slope;
};

// Leaves a tile's mean in `mean` and its sum of squared deviations in `m2`. The sums are taken
// about the mean of the first sixteenth of the tile, which lies within four standard deviations of
// the true one, so they cancel by a factor of 17 at most.
template <class T, class Layout>
void tile_moments(const Layout& layout, const Tile& tile, const T* x, double* mean, double* m2) {
  std::vector<float> pivots(layout.shape.channels);
  const auto deviations = [x, table = pivots.data()](const auto& channel) {
    return [x, pivot = channel(table)](int64_t at, auto lanes) {
      const Vec deviation = load_ahead(x + at, lanes) - pivot;
      return VecPair{deviation, deviation * deviation};
    };
  };
  Tile head = tile;
  head.count = ceil_div(tile.count, 16);
  layout.reduce(head, deviations, mean, m2);
  const double head_share = 1.0 / layout.values_per_channel(head);
  for (int64_t c = tile.first; c < tile.last; ++c) {
    pivots[c] = std::isfinite(mean[c]) ? mean[c] * head_share : 0;  // an infinite mean stays one
    mean[c] = m2[c] = 0;
  }
  layout.reduce(tile, deviations, mean, m2);
  const double share = 1.0 / layout.values_per_channel(tile);
  for (int64_t c = tile.first; c < tile.last; ++c) {
    m2[c] -= mean[c] * mean[c] * share;
    mean[c] = pivots[c] + mean[c] * share;
  }
}

// Sums a [parts, C] table, one part per `stride`, over each domain's groups.
template <class T>
void sum_groups(const DsbnInput& in, const T* table, int64_t stride, double scale, float* out) {
  const int64_t channels = in.shape.channels;
  for (int64_t domain = 0; domain < in.domains; ++domain) {
    std::vector<double> total(channels);
    for (int64_t part = domain * in.groups; part < (domain + 1) * in.groups; ++part) {
      for (int64_t c = 0; c < channels; ++c) total[c] += table[part * stride + c];
    }
    for (int64_t c = 0; c < channels; ++c) out[domain * channels + c] = total[c] * scale;
  }
}

// Gives each channel the mean of the values of its span.
void average_spans(int64_t span, int64_t first, int64_t last, auto* values) {
  for (auto* run = values + first; run < values + last; run += span)
    std::fill_n(run, span, std::accumulate(run, run + span, 0.0) / span);
}

template <class T, class Layout>
void forward(const DsbnForward& p, const Layout& layout) {
  const DsbnInput& in = p.in;
  const T *x = static_cast<const T*>(in.x), *residual = static_cast<const T*>(p.residual);
  T* out = static_cast<T*>(p.out);
  const int64_t channels = in.shape.channels, count = in.values_per_channel();
  const int64_t slices = count == 0 ? 0 : p.gathered ? 1 : layout.slices(in.parts());
  Sums sums(in.parts(), slices, channels);
  std::vector<double> slice_sizes(in.parts() * slices);
  std::vector<float> unbiased(in.parts() * channels);

  const auto gather = [&](const Tile& tile) {
    if (p.replays || p.gathered || in.is_frozen(tile.part)) return;
    if (tile.first == 0) {
      slice_sizes[tile.part * slices + tile.slice] = layout.values_per_channel(tile);
    }
    tile_moments(layout, tile, x, sums.a(tile.part, tile.slice), sums.b(tile.part, tile.slice));
  };

  const auto merge = [&](int64_t part, int64_t first, int64_t last) {
    const Channels tables(in, part);
    float* variance = unbiased.data() + part * channels;
    if (in.is_frozen(part) || slices == 0) {
      for (int64_t c = first; c < last; ++c) {
        tables.mean[c] = in.is_frozen(part) ? p.running_mean[tables.domain][c] : kNan;
        variance[c] = in.is_frozen(part) ? p.running_var[tables.domain][c] : kNan;
        tables.rstd[c] = 1 / std::sqrt(variance[c] + static_cast<float>(p.eps));
      }
      return;
    }
    double *mean = sums.a(part, 0), *m2 = sums.b(part, 0);
    for (int64_t c = first; p.gathered && c < last; ++c) {
      mean[c] = p.gathered[c];
      m2[c] = static_cast<double>(p.gathered[channels + c]) * count;
    }
    for (int64_t slice = 1; slice < slices; ++slice) {  // the pairwise update of Chan et al.
      const double* sizes = slice_sizes.data() + part * slices;
      const double before = std::accumulate(sizes, sizes + slice, 0.0);
      const double share = sizes[slice] / (before + sizes[slice]);
      const double *other_mean = sums.a(part, slice), *other_m2 = sums.b(part, slice);
      for (int64_t c = first; c < last; ++c) {
        const double gap = other_mean[c] - mean[c];
        m2[c] += other_m2[c] + gap * gap * before * share;
        mean[c] = mean[c] * (1 - share) + other_mean[c] * share;
      }
    }
    if (in.span > 1) {
      const std::vector<double> own(mean, mean + channels);
      average_spans(in.span, first, last, mean);
      for (int64_t c = first; c < last; ++c)
        m2[c] += count * (own[c] - mean[c]) * (own[c] - mean[c]);
      average_spans(in.span, first, last, m2);
    }
    const double per_value = 1.0 / count, per_degree = 1.0 / (count - 1);
    for (int64_t c = first; c < last; ++c) {
      const double squares = m2[c] < 0 ? 0 : m2[c];
      tables.mean[c] = mean[c];
      tables.rstd[c] = 1 / std::sqrt(static_cast<float>(squares * per_value + p.eps));
      variance[c] = squares * per_degree;
    }
  };

  const auto finish = [&](int64_t part, int64_t first, int64_t last) {
    if (p.replays) return;
    merge(part, first, last);
    const Channels tables(in, part);
    for (int64_t c = first; c < last; ++c) {
      tables.scale[c] = p.weight[tables.domain][c] * tables.rstd[c];
      tables.bias[c] = p.bias[tables.domain][c];
      tables.slope[c] = p.slopes ? p.slopes[c] : 0;
    }
  };

  const bool stream = should_stream(out, in.shape);
  const auto apply_with = [&](const Tile& tile, const auto& activate) {
    layout.map(tile, [=, tables = Channels(in, tile.part)](const auto& channel) {
      return [=, affine = Affine(tables, channel)](int64_t at, auto lanes) {
        Vec y = affine(load_ahead(x + at, lanes));
        if (residual) y += load_ahead(residual + at, lanes);
        write(out + at, activate(y, affine.slope), lanes, stream);
      };
    });
  };
  const auto apply = [&, kind = in.activation](const Tile& tile) {
    if (is_clamp(kind))
      return apply_with(tile, [clamp = Clamp(kind)](Vec y, Vec) { return clamp(y); });
    apply_with(tile, [kind](Vec y, Vec slope) { return activated(kind, y, slope); });
  };

  if (count * channels > 0) {
    layout.two_passes(in.parts(), gather, finish, apply);
  } else {
    for (int64_t part = 0; part < in.parts(); ++part) finish(part, 0, channels);
  }
  if (p.replays) return;
  sum_groups(in, in.moments, channels, 1.0 / in.groups, p.batch_mean);
  sum_groups(in, unbiased.data(), channels, 1.0 / in.groups, p.batch_var);
}

// How backward passes the activation. Deciding at compile time keeps the loops in registers. After
// a residual, the output tells where a ReLU was open, and the first pass writes the gated gradient
// for the second. `any` does so too, in the place of grad_x, so its derivative is evaluated once.
enum class Gate { none, output, clamp, any };

// With g the gradient behind the activation and n values per channel:
//   grad_bias = sum g,  grad_weight = rstd sum g (x - mean),
//   grad_x = weight rstd (g - grad_bias / n - (x - mean) rstd grad_weight / n).
// In a span each channel has a weight of its own, which goes within the bracket and the sums.
template <class T, Gate kGate, class Layout>
void backward(const DsbnBackward& p, const Layout& layout) {
  const DsbnInput& in = p.in;
  const T *x = static_cast<const T*>(in.x), *out = static_cast<const T*>(p.out);
  const T* grad_out = static_cast<const T*>(p.grad_out);
  T *grad_x = static_cast<T*>(p.grad_x), *grad_residual = static_cast<T*>(p.grad_residual);
  const int64_t channels = in.shape.channels, count = in.values_per_channel();
  const int64_t slices = count ? layout.slices(in.parts()) : 1;
  Sums sums(in.parts(), slices, channels),
      slope_sums(p.grad_slopes ? in.parts() : 0, slices, channels);
  std::vector<float> gains(in.parts() * channels), shifts(in.parts() * channels),
      slopes(in.parts() * channels);

  const Activation kind = in.activation;
  const float high = kind == Activation::relu6 ? 6 : kNan;  // no value is at least NaN
  // A 16-bit grad_x would round the gated gradient.
  constexpr bool kIsKept =
      kGate == Gate::output || (kGate == Gate::any && std::is_same_v<T, float>);
  T* const kept = kGate == Gate::output ? grad_residual : grad_x;
  const auto gated = [=](const Affine& affine, Vec value, int64_t at, auto lanes) {
    const Vec grad = load_ahead(grad_out + at, lanes);
    if constexpr (kGate == Gate::none) return grad;
    if constexpr (kGate == Gate::output) return load_ahead(out + at, lanes) <= 0 ? Vec{} : grad;
    const Vec y = affine(value);
    if constexpr (kGate == Gate::clamp) return y <= 0 ? Vec{} : y >= high ? Vec{} : grad;
    return behind(kind, grad, y, affine.slope);
  };

  const auto gather = [&](const Tile& tile) {
    const auto bind = [=, tables = Channels(in, tile.part)](const auto& channel) {
      return [=, affine = Affine(tables, channel)](int64_t at, auto lanes) {
        const Vec value = load_ahead(x + at, lanes), grad = gated(affine, value, at, lanes);
        if (kIsKept) store(kept + at, grad, lanes);
        return VecPair{grad, grad * (value - affine.mean)};
      };
    };
    layout.reduce(tile, bind, sums.a(tile.part, tile.slice), sums.b(tile.part, tile.slice));
    if constexpr (kGate == Gate::any) {
      if (!p.grad_slopes) return;
      const auto below_zero = [=, tables = Channels(in, tile.part)](const auto& channel) {
        return [=, affine = Affine(tables, channel)](int64_t at, auto lanes) {
          const Vec y = affine(load(x + at, lanes));
          return VecPair{y > 0 ? Vec{} : y * load(grad_out + at, lanes), Vec{}};
        };
      };
      layout.reduce(tile, below_zero, slope_sums.a(tile.part, tile.slice),
                    slope_sums.b(tile.part, tile.slice));
    }
  };

  const auto finish = [&](int64_t part, int64_t first, int64_t last) {
    double *grad_bias = sums.a(part, 0), *grad_weight = sums.b(part, 0);
    for (int64_t slice = 1; slice < slices; ++slice) {
      for (int64_t c = first; c < last; ++c) grad_bias[c] += sums.a(part, slice)[c];
      for (int64_t c = first; c < last; ++c) grad_weight[c] += sums.b(part, slice)[c];
    }
    const float* rstd = Channels(in, part).rstd;
    const double per_value = 1.0 / count;
    for (int64_t c = first; c < last; ++c) {
      gains[part * channels + c] = p.weight[part / in.groups][c] * rstd[c];
      grad_weight[c] *= rstd[c];
      shifts[part * channels + c] = grad_bias[c] * per_value;
      slopes[part * channels + c] = grad_weight[c] * rstd[c] * per_value;
    }
    if (in.span == 1) return;
    for (float* table : {&shifts[part * channels], &slopes[part * channels]}) {
      for (int64_t c = first; c < last; ++c) table[c] *= p.weight[0][c];
      average_spans(in.span, first, last, table);
    }
    std::copy(rstd + first, rstd + last, &gains[part * channels + first]);
  };

  const bool stream = kGate != Gate::any && grad_x != x && should_stream(grad_x, in.shape);
  const auto apply = [&](const Tile& tile) {
    const float *shift_row = &shifts[tile.part * channels],
                *slope_row = &slopes[tile.part * channels],
                *gain_row = &gains[tile.part * channels];
    const bool frozen = in.is_frozen(tile.part);
    const float* const spanned_weights = in.span > 1 ? p.weight[0] : nullptr;
    layout.map(tile, [=, tables = Channels(in, tile.part)](const auto& channel) {
      const Vec shift = channel(shift_row), slope = channel(slope_row), gain = channel(gain_row);
      const Vec within = spanned_weights ? channel(spanned_weights) : broadcast(1);
      return [=, affine = Affine(tables, channel)](int64_t at, auto lanes) {
        const Vec value = load_ahead(x + at, lanes);
        const Vec grad = kIsKept ? load_ahead(kept + at, lanes) : gated(affine, value, at, lanes);
        const Vec centred = frozen ? grad : grad * within - shift - (value - affine.mean) * slope;
        write(grad_x + at, centred * gain, lanes, stream);
      };
    });
  };

  if (count * channels > 0) layout.two_passes(in.parts(), gather, finish, apply);
  sum_groups(in, sums.a(0, 0), 2 * slices * channels, 1.0, p.grad_bias);
  sum_groups(in, sums.b(0, 0), 2 * slices * channels, 1.0, p.grad_weight);
  for (int64_t c = 0; p.grad_slopes && c < channels; ++c) {
    double total = 0;
    for (int64_t slice = 0; slice < in.parts() * slices; ++slice)
      total += slope_sums.a(0, slice)[c];
    p.grad_slopes[c] = total;
  }
}

}  // namespace

template <Isa>
void DsbnForward::run() const {
  with_dtype(in.shape.dtype, [&]<class T>(T) {
    in.shape.channels_last ? forward<T>(*this, Pixels{in.shape, in.is_per_image})
                           : forward<T>(*this, Planes{in.shape});
  });
}

template <Isa>
void DsbnBackward::run() const {
  with_dtype(in.shape.dtype, [&]<class T>(T) {
    const auto over = [&](const auto& layout) {
      if (in.activation == Activation::none) return backward<T, Gate::none>(*this, layout);
      if (out) return backward<T, Gate::output>(*this, layout);
      if (is_clamp(in.activation)) return backward<T, Gate::clamp>(*this, layout);
      backward<T, Gate::any>(*this, layout);
    };
    in.shape.channels_last ? over(Pixels{in.shape, in.is_per_image}) : over(Planes{in.shape});
  });
}

template <Isa>
void DsbnTrack::run() const {
  const bool is_near_running = std::abs(momentum) < 0.5f;
  const float step = is_near_running ? momentum : momentum - 1;
  for_each_vector(channels, [&](int64_t c, auto lanes) {
    const Vec from = load(running + c, lanes), to = load(batch + c, lanes);
    store(running + c, (is_near_running ? from : to) + step * (to - from), lanes);
  });
}

template void DsbnTrack::run<kIsa>() const;
template void DsbnForward::run<kIsa>() const;
template void DsbnBackward::run<kIsa>() const;

}  // namespace cdk
