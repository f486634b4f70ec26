// See Note [Impact scores]. Vectors run over classes. A block of samples keeps its probabilities in
// cache while the weight's columns pass by, and a small shift takes a shorter series.
#include <vector>

#include "common/distance.h"
#include "common/exp.h"
#include "impact/params.h"

namespace cdk {
namespace {

constexpr int64_t kSamples = 2 * kTileRows;

// The weight twice: as panels for the logits, and as one run of vectors per neuron. Padding
// classes copy class 0, so they stay within each column's spread.
struct Classifier {
  explicit Classifier(const ImpactScores& p)
      : padded(round_up(p.classes, kTileColumns)),
        vectors(padded / kLanes),
        panels(padded * p.width),
        columns(padded * p.width),
        bias(padded, -kInfinity) {
    std::copy_n(p.bias, p.classes, bias.begin());
    parallel_for(
        padded / kTileColumns, 2 * kTileColumns * p.width, [&](int64_t begin, int64_t end) {
          std::vector<Word> row(p.width + 1);
          for (int64_t first = begin * kTileColumns; first < end * kTileColumns;
               first += kTileColumns) {
            for (int64_t c = first; c < first + kTileColumns; ++c) {
              std::memcpy(row.data(), p.weight + (c < p.classes ? c : 0) * p.width, 4 * p.width);
              put_in_panel(row.data(), p.width, c, panels.data());
            }
            for (int64_t i = 0; i < p.width; ++i) {
              std::copy_n(panels.data() + first * p.width + i * kTileColumns, kTileColumns,
                          columns.data() + i * padded + first);
            }
          }
        });
  }

  const IntVec* column(int64_t i) const {
    return reinterpret_cast<const IntVec*>(columns.data()) + i * vectors;
  }

  int64_t padded, vectors;
  Words panels, columns;
  std::vector<float> bias;
};

double softplus(double r) { return std::max(r, 0.0) + std::log1p(std::exp(-std::abs(r))); }

// `vectors` is even.
template <class Term>
CDK_INLINE double log_sum_exp(int64_t vectors, const Term& term) {
  Vec even = broadcast(-kInfinity), odd = even;
  for (int64_t v = 0; v < vectors; v += 2) {
    even = maximum(term(v), even);
    odd = maximum(term(v + 1), odd);
  }
  const float top = max_lanes(maximum(even, odd));
  if (top == -kInfinity) return top;
  Vec sum{};
  for (int64_t v = 0; v < vectors; v += 2)
    sum += exp_nonpositive(term(v) - top) + exp_nonpositive(term(v + 1) - top);
  return top + std::log(static_cast<double>(sum_lanes(sum)));
}

// What one sample's neurons share.
struct Sample {
  explicit Sample(int64_t vectors) : margins(vectors), probabilities(vectors) {}

  // Turns the logits in `margins` into t, with -inf at the label.
  void prepare(int64_t label) {
    const int64_t vectors = margins.size();
    const float own = margins[label / kLanes][label % kLanes];
    for (Vec& t : margins) t -= own;
    margins[label / kLanes][label % kLanes] = -kInfinity;
    loss = softplus(log_sum_exp(vectors, [&](int64_t v) { return margins[v]; })) + (own - own);
    // The label's own term is 0 whatever its probability. Tiny ones become 0: subnormal products
    // are slow.
    for (int64_t v = 0; v < vectors; ++v) {
      const Vec log_p = margins[v] - static_cast<float>(loss);
      probabilities[v] = log_p < -70 ? Vec{} : exp_nonpositive(log_p);
    }
  }

  // sum_c p_c expm1(a_c), with a_c = -g (w_c - own).
  template <int kDegree>
  float series(const IntVec* column, float own, float g) const {
    const Vec* p = probabilities.data();
    const auto term = [=](int64_t v, Vec sum) {
      const Vec a = (own - (Vec)column[v]) * g;
      return sum + (p[v] * a) * expm1_over_x<kDegree>(a);
    };
    Vec even{}, odd{};
    for (size_t v = 0; v < probabilities.size(); v += 2) {
      even = term(v, even);
      odd = term(v + 1, odd);
    }
    return sum_lanes(even + odd);
  }

  // Each degree leaves less than 3e-7 of a term at its largest shift.
  float score(const IntVec* column, float own, float g, float spread) const {
    if (g == 0) return 0;
    if (std::isnan(loss)) return kNan;
    const float shift = std::abs(g) * spread;
    if (shift <= 0.07f) return std::log1p(series<4>(column, own, g));
    if (shift <= 0.33f) return std::log1p(series<6>(column, own, g));
    if (shift <= 1) return std::log1p(series<9>(column, own, g));
    if (shift <= 2) return std::log1p(series<13>(column, own, g));
    const Vec* t = margins.data();
    const auto moved = [=](int64_t v) { return t[v] + (own - (Vec)column[v]) * g; };
    return softplus(log_sum_exp(margins.size(), moved)) - loss;
  }

  std::vector<Vec> margins, probabilities;
  double loss = 0;
};

CDK_FLATTEN void score_blocks(const ImpactScores& p, const Classifier& classifier, int64_t begin,
                              int64_t end) {
  std::vector<Sample> samples(kSamples, Sample(classifier.vectors));
  std::vector<Word> rows(kSamples * p.width);
  for (int64_t first = begin * kSamples; first < end * kSamples; first += kSamples) {
    const int64_t count = std::min(kSamples, p.samples - first);
    std::memcpy(rows.data(), p.features + first * p.width, 4 * count * p.width);
    for (int64_t c = 0; c < classifier.padded; c += kTileColumns) {
      const Word* panel = classifier.panels.data() + c * p.width;
      for (int64_t n = 0; n < count; n += kTileRows) {
        Vec logits[kTileRows][kTileVectors];
        dot_tile<Vec>(&rows[n * p.width], p.width, panel, p.width, logits, panel, 0);
        for (int r = 0; r < kTileRows; ++r) {
          for (int v = 0; v < kTileVectors; ++v) {
            samples[n + r].margins[c / kLanes + v] =
                logits[r][v] + load(&classifier.bias[c + v * kLanes]);
          }
        }
      }
    }
    for (int64_t n = 0; n < count; ++n) samples[n].prepare(p.labels[first + n]);
    for (int64_t i = 0; i < p.width; ++i) {
      for (int64_t n = first; n < first + count; ++n) {
        const float own = p.weight[p.labels[n] * p.width + i], g = p.features[n * p.width + i];
        p.scores[n * p.width + i] =
            samples[n - first].score(classifier.column(i), own, g, p.spread[i]);
      }
    }
  }
}

}  // namespace

template <Isa>
void ImpactScores::run() const {
  if (samples * width == 0) return;
  const Classifier classifier(*this);
  parallel_for(ceil_div(samples, kSamples), kSamples * width * classes,
               [&](int64_t begin, int64_t end) { score_blocks(*this, classifier, begin, end); });
}

template void ImpactScores::run<kIsa>() const;

}  // namespace cdk
