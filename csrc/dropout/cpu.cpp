// One pass over the data. The sigmoid is taken once per domain; the draws are Note [Philox draws].
#include <cmath>
#include <vector>

#include "common/exp.h"
#include "common/philox.h"
#include "dropout/params.h"

namespace cdk {
namespace {

using Vectors = std::vector<Vec>;

// One domain's keep probabilities, padded to whole vectors, and its scale.
struct Keep {
  Vectors probabilities;
  float scale = 1;
};

Keep keep_of(const GuidedDropout& p, int64_t domain) {
  const int64_t channels = p.shape.channels;
  Keep keep{Vectors(ceil_div(channels, kLanes))};
  Vec total{};
  for_each_vector(channels, [&](int64_t c, auto lanes) {
    const Vec score = load(p.scores + domain * channels + c, lanes);
    Vec probability = broadcast(1);
    if (p.mask == Mask::sign) {
      probability = score > 0 ? probability : Vec{};
    } else if (p.mask != Mask::none) {
      const Vec logit = -absolute(score / p.temperature);
      const Vec small = logit < -87 ? Vec{} : exp_nonpositive(logit);
      probability = (score < 0 ? small : probability) / (1 + small);
    }
    total += keep.probabilities[c / kLanes] = pad(probability, lanes, 0);
  });
  if (p.rescale && sum_lanes(total) > 0) keep.scale = channels / sum_lanes(total);
  return keep;
}

__attribute__((noinline)) Vec exact_mask(const GuidedDropout& p, int64_t domain, int64_t c, Vec u) {
  Vec kept{};
  for (int i = 0; i < kLanes && c + i < p.shape.channels; ++i) {
    const double score = p.scores[domain * p.shape.channels + c + i];
    kept[i] = u[i] < 1 / (1 + std::exp(-score / p.temperature));
  }
  return kept;
}

// Calls f(channel, multipliers) for each vector of one row's channels.
template <class F>
CDK_INLINE void for_each_multiplier(const GuidedDropout& p, int64_t row, int64_t domain,
                                    const Keep& keep, const F& f) {
  const Vec *probabilities = keep.probabilities.data(), scale = broadcast(keep.scale);
  if (p.mask != Mask::draw) {
    for (int64_t c = 0; c < p.shape.channels; c += kLanes) f(c, probabilities[c / kLanes] * scale);
    return;
  }
  constexpr int kVectors = kLanes == 16 ? 8 : 4;  // as many as the registers hold
  for_each_draw<kVectors>(*p.seed, row, p.shape.channels, [&](int64_t c, Vec u) {
    const Vec gap = u - probabilities[c / kLanes];
    if (__builtin_expect(at_most(absolute(gap), broadcast(kCloseDraw)), 0)) {
      f(c, exact_mask(p, domain, c, u) > 0 ? scale : Vec{});
    } else {
      f(c, gap < 0 ? scale : Vec{});
    }
  });
}

template <class T>
CDK_FLATTEN void multiply_rows(const GuidedDropout& p, int64_t begin, int64_t end) {
  const int64_t channels = p.shape.channels, positions = p.shape.positions;
  const bool stream = should_stream(p.out, p.shape);
  std::vector<Keep> keeps(p.domain_count);
  Vectors multipliers(positions == 1 ? 0 : ceil_div(channels, kLanes));
  for (int64_t row = begin; row < end; ++row) {
    const int64_t domain = p.domains ? p.domains[row] : p.domain;
    if (keeps[domain].probabilities.empty()) keeps[domain] = keep_of(p, domain);
    const T* x = p.x ? static_cast<const T*>(p.x) + row * channels * positions : nullptr;
    T* out = static_cast<T*>(p.out) + row * channels * positions;
    const auto multiply = [=](int64_t at, Vec by, auto lanes) {
      write(out + at, x ? load_ahead(x + at, lanes) * by : by, lanes, stream);
    };
    if (positions == 1) {
      for_each_multiplier(p, row, domain, keeps[domain], [=](int64_t c, Vec by) {
        c + kLanes <= channels ? multiply(c, by, AllLanes{})
                               : multiply(c, by, static_cast<int>(channels - c));
      });
      continue;
    }
    Vec* const by = multipliers.data();
    for_each_multiplier(p, row, domain, keeps[domain],
                        [=](int64_t c, Vec v) { by[c / kLanes] = v; });
    if (p.shape.channels_last) {
      for (int64_t s = 0; s < positions; ++s) {
        for_each_vector(channels, [=](int64_t c, auto lanes) {
          multiply(s * channels + c, by[c / kLanes], lanes);
        });
      }
    } else {
      for (int64_t c = 0; c < channels; ++c) {
        const Vec same = broadcast(by[c / kLanes][c % kLanes]);
        for_each_vector(positions,
                        [=](int64_t s, auto lanes) { multiply(c * positions + s, same, lanes); });
      }
    }
  }
  finish_streaming();
}

}  // namespace

template <Isa>
void GuidedDropout::run() const {
  with_dtype(shape.dtype, [&]<class T>(T) {
    parallel_for(shape.rows, shape.row_size(),
                 [&](int64_t begin, int64_t end) { multiply_rows<T>(*this, begin, end); });
  });
}

template void GuidedDropout::run<kIsa>() const;

}  // namespace cdk
