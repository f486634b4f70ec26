// Each direction gathers two sums per channel and then applies them, while the data is in cache.
#include <cmath>
#include <numeric>
#include <vector>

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
        weight(in.weight[domain]),
        bias(in.bias[domain]) {}

  int64_t domain;
  float *mean, *rstd;
  const float *weight, *bias;
};

// Backward finds the ReLU's mask by evaluating this again, so both directions must round alike.
struct Affine {
  template <class Channel>
  CDK_INLINE Affine(const Channels& tables, const Channel& channel)
      : mean(channel(tables.mean)),
        scale(channel(tables.weight) * channel(tables.rstd)),
        bias(channel(tables.bias)) {}

  CDK_INLINE Vec operator()(Vec x) const { return (x - mean) * scale + bias; }

  Vec mean, scale, bias;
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

template <class T, class Layout>
void forward(const DsbnForward& p, const Layout& layout) {
  const DsbnInput& in = p.in;
  const T *x = static_cast<const T*>(in.x), *residual = static_cast<const T*>(p.residual);
  T* out = static_cast<T*>(p.out);
  const int64_t channels = in.shape.channels, count = in.values_per_channel();
  const int64_t slices = count ? layout.slices(in.parts()) : 0;
  Sums sums(in.parts(), slices, channels);
  std::vector<double> slice_sizes(in.parts() * slices);
  std::vector<float> unbiased(in.parts() * channels);

  const auto gather = [&](const Tile& tile) {
    if (p.replays || in.is_frozen(tile.part)) return;
    if (tile.first == 0) {
      slice_sizes[tile.part * slices + tile.slice] = layout.values_per_channel(tile);
    }
    tile_moments(layout, tile, x, sums.a(tile.part, tile.slice), sums.b(tile.part, tile.slice));
  };

  const auto finish = [&](int64_t part, int64_t first, int64_t last) {
    if (p.replays) return;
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
    const double per_value = 1.0 / count, per_degree = 1.0 / (count - 1);
    for (int64_t c = first; c < last; ++c) {
      const double squares = m2[c] < 0 ? 0 : m2[c];
      tables.mean[c] = mean[c];
      tables.rstd[c] = 1 / std::sqrt(static_cast<float>(squares * per_value + p.eps));
      variance[c] = squares * per_degree;
    }
  };

  const bool stream = should_stream(out, in.shape), rectify = in.relu;
  const auto apply = [&](const Tile& tile) {
    layout.map(tile, [=, tables = Channels(in, tile.part)](const auto& channel) {
      return [=, affine = Affine(tables, channel)](int64_t at, auto lanes) {
        Vec y = affine(load_ahead(x + at, lanes));
        if (residual) y += load_ahead(residual + at, lanes);
        write(out + at, rectify ? relu(y) : y, lanes, stream);
      };
    });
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

// Where backward finds the ReLU's mask. Deciding at compile time keeps the loops in registers. With
// the output's, the first pass writes the gated gradient, and the second reads it instead of two
// maps.
enum class Gate { none, output, input };

// With g the gradient behind the ReLU and n values per channel:
//   grad_bias = sum g,  grad_weight = rstd sum g (x - mean),
//   grad_x = weight rstd (g - grad_bias / n - (x - mean) rstd grad_weight / n).
template <class T, Gate kGate, class Layout>
void backward(const DsbnBackward& p, const Layout& layout) {
  const DsbnInput& in = p.in;
  const T *x = static_cast<const T*>(in.x), *out = static_cast<const T*>(p.out);
  const T* grad_out = static_cast<const T*>(p.grad_out);
  T *grad_x = static_cast<T*>(p.grad_x), *grad_residual = static_cast<T*>(p.grad_residual);
  const int64_t channels = in.shape.channels, count = in.values_per_channel();
  const int64_t slices = count ? layout.slices(in.parts()) : 1;
  Sums sums(in.parts(), slices, channels);
  std::vector<float> shifts(in.parts() * channels), slopes(in.parts() * channels);

  const auto gated = [=](const Affine& affine, Vec value, int64_t at, auto lanes) {
    const Vec grad = load_ahead(grad_out + at, lanes);
    if (kGate == Gate::none) return grad;
    const Vec activation = kGate == Gate::output ? load_ahead(out + at, lanes) : affine(value);
    return activation <= 0 ? Vec{} : grad;
  };

  const auto gather = [&](const Tile& tile) {
    const auto bind = [=, tables = Channels(in, tile.part)](const auto& channel) {
      return [=, affine = Affine(tables, channel)](int64_t at, auto lanes) {
        const Vec value = load_ahead(x + at, lanes), grad = gated(affine, value, at, lanes);
        if (kGate == Gate::output) store(grad_residual + at, grad, lanes);
        return VecPair{grad, grad * (value - affine.mean)};
      };
    };
    layout.reduce(tile, bind, sums.a(tile.part, tile.slice), sums.b(tile.part, tile.slice));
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
      grad_weight[c] *= rstd[c];
      shifts[part * channels + c] = grad_bias[c] * per_value;
      slopes[part * channels + c] = grad_weight[c] * rstd[c] * per_value;
    }
  };

  const bool stream = should_stream(grad_x, in.shape);
  const auto apply = [&](const Tile& tile) {
    const float *shift_row = &shifts[tile.part * channels],
                *slope_row = &slopes[tile.part * channels];
    const bool frozen = in.is_frozen(tile.part);
    layout.map(tile, [=, tables = Channels(in, tile.part)](const auto& channel) {
      const Vec shift = channel(shift_row), slope = channel(slope_row);
      return [=, affine = Affine(tables, channel)](int64_t at, auto lanes) {
        const Vec value = load_ahead(x + at, lanes);
        const Vec grad = kGate == Gate::output ? load_ahead(grad_residual + at, lanes)
                                               : gated(affine, value, at, lanes);
        const Vec centred = frozen ? grad : grad - shift - (value - affine.mean) * slope;
        write(grad_x + at, centred * affine.scale, lanes, stream);
      };
    });
  };

  if (count * channels > 0) layout.two_passes(in.parts(), gather, finish, apply);
  sum_groups(in, sums.a(0, 0), 2 * slices * channels, 1.0, p.grad_bias);
  sum_groups(in, sums.b(0, 0), 2 * slices * channels, 1.0, p.grad_weight);
}

}  // namespace

template <Isa>
void DsbnForward::run() const {
  with_dtype(in.shape.dtype, [&]<class T>(T) {
    in.shape.channels_last ? forward<T>(*this, Pixels{in.shape})
                           : forward<T>(*this, Planes{in.shape});
  });
}

template <Isa>
void DsbnBackward::run() const {
  with_dtype(in.shape.dtype, [&]<class T>(T) {
    const auto over = [&](const auto& layout) {
      if (!in.relu) return backward<T, Gate::none>(*this, layout);
      if (out) return backward<T, Gate::output>(*this, layout);
      backward<T, Gate::input>(*this, layout);
    };
    in.shape.channels_last ? over(Pixels{in.shape}) : over(Planes{in.shape});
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
