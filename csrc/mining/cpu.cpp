// The anchors stay in cache as quantised panels while the candidates stream past once, a strip at a
// time. A pair that survives the screen (Note [Screening]) waits to be scored, since a later one
// usually beats it by the bounds alone. Well-separated data then needs one exact distance per pair
// that is returned.
#include <vector>

#include "common/amx.h"
#include "mining/params.h"

namespace cdk {
namespace {

// The mean of the anchors' finite values. Any centre gives the same rows; this one screens best.
std::vector<float> centre_of(const MiningForward& p) {
  std::vector<float> centre(p.width);
  for (int64_t i = 0; i < p.anchor_count; ++i) {
    for_each_vector(p.width, [&](int64_t k, auto lanes) {
      const Vec v = load(p.anchors + i * p.width + k, lanes);
      const Vec share = (v - v == 0 ? v : Vec{}) * (1.0f / p.anchor_count);
      store(centre.data() + k, load(centre.data() + k, lanes) + share, lanes);
    });
  }
  return centre;
}

// Labels are compared in vectors by 32-bit digests, which only ever admits too many pairs.
int32_t digest(int64_t label) { return static_cast<int32_t>(label); }

struct Anchors {
  template <class Screen>
  Anchors(const MiningForward& p, const Screen& screen)
      : padded(round_up(p.anchor_count, kTileColumns)),
        panels(padded * screen.words()),
        steps(padded, kNan),
        squared_norms(padded, kNan),
        digests(padded / kLanes) {
    parallel_for(padded / kLanes, 3 * kLanes * p.width, [&](int64_t begin, int64_t end) {
      const Words strip(kLanes * screen.row_stride());
      for (int64_t i = kLanes * begin; i < kLanes * end; ++i) {
        Word* const row = strip.data() + i % kLanes * screen.row_stride();
        if (i < p.anchor_count) {
          const RowScale scale = screen.quantise(p.anchors + i * p.width, row);
          steps[i] = scale.step;
          squared_norms[i] = scale.squared_norm;
          digests[i / kLanes][i % kLanes] = digest(p.labels[i]);
        } else {
          std::fill_n(row, screen.words(), 0);
        }
        if (i % kLanes == kLanes - 1) put_in_panels(strip, screen, i + 1 - kLanes);
      }
    });
  }

  // What put_in_panel does, for kLanes rows at once. The words pass as floats, bit for bit.
  CDK_FLATTEN void put_in_panels(const Words& strip, const ScreenBase& screen,
                                 int64_t column) const {
    const int64_t words = screen.words();
    const float* rows = reinterpret_cast<const float*>(strip.data());
    Word* out = panel_column(panels.data(), words, column);
    for (int64_t word = 0; word < words; word += kLanes) {
      const Square square = transposed(load_square(rows + word, screen.row_stride()));
      for (int k = 0; k < kLanes; ++k)
        std::memcpy(out + (word + k) * kTileColumns, &square[k], sizeof(Vec));
    }
  }

  int64_t padded;
  Words panels;
  std::vector<float> steps, squared_norms;
  std::vector<IntVec> digests;
};

// The hardest candidate so far, per side and anchor. A key is a squared distance, negated on side
// 0, so both sides look for a minimum.
template <class T>
class Hardest {
 public:
  struct Scored {
    double key = kInfinity;
    int64_t row = -1;
  };

  Hardest(const MiningForward& p, int64_t padded)
      : p_(p), padded_(padded), limits_(2 * padded, kInfinity), slots_(2 * padded) {}

  // No candidate whose key exceeds this can win.
  const float& limit(int side, int64_t anchor) const { return limits_[side * padded_ + anchor]; }

  // Takes a candidate whose key lies in [lower, upper]. Rows must come in rising order.
  void offer(int side, int64_t anchor, int64_t row, float lower, float upper) {
    const int64_t at = side * padded_ + anchor;
    float& limit = limits_[at];
    if (lower > limit) return;
    limit = std::min(limit, upper);
    const Scored best = settle(side, anchor, limit);
    limit = std::min<float>(limit, best.key);  // the screen's slack covers this rounding
    slots_[at] = {best, row, lower};
  }

  // The best row, after scoring the waiting one if it can reach `limit`. Ties go to the lowest row.
  Scored settle(int side, int64_t anchor, float limit) const {
    const Slot& slot = slots_[side * padded_ + anchor];
    if (slot.waiting_row < 0 || slot.waiting_lower > limit) return slot.best;
    const T* candidate = static_cast<const T*>(p_.candidates) + slot.waiting_row * p_.width;
    const double squared =
        exact_squared_distance(p_.anchors + anchor * p_.width, candidate, p_.width);
    const double key = side ? squared : -squared;
    return key < slot.best.key ? Scored{key, slot.waiting_row} : slot.best;
  }

 private:
  struct Slot {
    Scored best;
    int64_t waiting_row = -1;
    float waiting_lower = 0;
  };

  const MiningForward& p_;
  int64_t padded_;
  std::vector<float> limits_;
  std::vector<Slot> slots_;
};

template <class T, class Screen>
void scan(const MiningForward& p, const Screen& screen, const Anchors& anchors, int64_t begin,
          int64_t end, Hardest<T>& hardest) {
  const T* candidates = static_cast<const T*>(p.candidates);
  const int64_t stride = screen.row_stride(), words = screen.words(), padded = anchors.padded;
  const int64_t strip_bytes = Screen::kRows * p.width * sizeof(T), panels = padded / kTileColumns;
  const int64_t prefetch_step = ceil_div(strip_bytes, std::max<int64_t>(panels * words, 1));
  const bool wide_labels = std::any_of(p.labels, p.labels + p.anchor_count,
                                       [](int64_t label) { return label != digest(label); });
  const Words strip(Screen::kRows * stride);
  std::fill_n(strip.data(), Screen::kRows * stride, 0);
  const typename Screen::Units units{};

  for (int64_t first = begin; first < end; first += Screen::kRows) {
    const int64_t count = std::min<int64_t>(Screen::kRows, end - first);
    RowScale scales[Screen::kRows];
    for (int r = 0; r < count; ++r) {
      scales[r] = screen.quantise(candidates + (first + r) * p.width, strip.data() + r * stride);
    }
    const char* next = reinterpret_cast<const char*>(candidates + (first + count) * p.width);
    for (int64_t column = 0; column < padded; column += kTileColumns) {
      typename Screen::Dots dots;
      const bool narrow = p.anchor_count - column <= kTileColumns / 2;
      const Word* panel = anchors.panels.data() + column * words;
      const Upcoming upcoming{next + column / kTileColumns * words * prefetch_step, prefetch_step};
      if (narrow) {
        screen.template multiply<kTileVectors / 2>(units, strip.data(), panel, dots, upcoming);
      } else {
        screen.multiply(units, strip.data(), panel, dots, upcoming);
      }

      for (int r = 0; r < count; ++r) {
        const int64_t row = first + r, label = p.candidate_labels[row];
        const bool digests_decide = !wide_labels && label == digest(label);
        for (int v = 0; v < (narrow ? kTileVectors / 2 : kTileVectors); ++v) {
          const int64_t at = column + v * kLanes;
          const Bounds bounds = screen.bounds(dots[r][v], scales[r], load(&anchors.steps[at]),
                                              load(&anchors.squared_norms[at]));
          const IntVec same = anchors.digests[at / kLanes] == digest(label);
          const Vec positive = same ? -bounds.upper : broadcast(kNan);
          const Vec negative =
              digests_decide ? (same ? broadcast(kNan) : bounds.lower) : bounds.lower;
          const uint32_t survivors = at_most(positive, load(&hardest.limit(0, at))) |
                                     at_most(negative, load(&hardest.limit(1, at)));
          for_each_bit(survivors, [&](int lane) {
            const float lower = bounds.lower[lane], upper = bounds.upper[lane];
            p.labels[at + lane] == label ? hardest.offer(0, at + lane, row, -upper, -lower)
                                         : hardest.offer(1, at + lane, row, lower, upper);
          });
        }
      }
    }
  }
}

template <class T>
void write_result(const MiningForward& p, int64_t anchor, int side, bool finite, double squared,
                  int64_t row) {
  const int64_t slot = 2 * anchor + side;
  float* direction = p.directions + slot * p.width;
  const float absent = side ? kInfinity : -kInfinity;
  p.rows[slot] = row;
  p.distances[slot] = !finite ? kNan : row < 0 ? absent : std::sqrt(std::max(squared, 1e-12));
  if (row < 0 || squared < 1e-12) {
    std::fill_n(direction, p.width, finite ? 0 : kNan);
    return;
  }
  const float *from = p.anchors + anchor * p.width, inverse = 1 / p.distances[slot];
  const T* to = static_cast<const T*>(p.candidates) + row * p.width;
  for_each_vector(p.width, [=](int64_t k, auto lanes) {
    store(direction + k, (load(from + k, lanes) - load(to + k, lanes)) * inverse, lanes);
  });
}

template <class T, class Screen>
void forward(const MiningForward& p, const Screen& screen) {
  const Anchors anchors(p, screen);
  const int64_t m = p.candidate_count, slices = std::clamp<int64_t>(m / 32, 1, thread_count());
  std::vector found(slices, Hardest<T>(p, anchors.padded));
  parallel_for(slices, m / slices * p.anchor_count * p.width / 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      scan<T>(p, screen, anchors, m * i / slices, m * (i + 1) / slices, found[i]);
    }
  });
  parallel_for(p.anchor_count, 9 * p.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (const int side : {0, 1}) {
        float limit = kInfinity;
        for (const auto& slice : found) limit = std::min(limit, slice.limit(side, i));
        typename Hardest<T>::Scored best;
        for (const auto& slice : found) {
          if (const auto other = slice.settle(side, i, limit); other.key < best.key) best = other;
        }
        write_result<T>(p, i, side, !std::isnan(anchors.steps[i]), std::abs(best.key), best.row);
      }
    }
  });
}

}  // namespace

template <Isa>
void MiningForward::run() const {
  if (anchor_count == 0) return;
  const std::vector<float> centre = centre_of(*this);
  with_screen(centre.data(), width, [&](const auto& screen) {
    with_dtype(dtype, [&]<class T>(T) { forward<T>(*this, screen); });
  });
}

// Threads own columns, so anchors that chose one row add to it in a fixed order.
template <Isa>
void MiningBackward::run() const {
  parallel_for(ceil_div(width, 16), 64 * anchor_count, [&](int64_t begin, int64_t end) {
    const int64_t first = 16 * begin, count = std::min(16 * end, width) - first;
    for (int64_t slot = 0; slot < 2 * anchor_count; ++slot) {
      const float grad = grad_distances[slot], *direction = directions + slot * width + first;
      float* anchor = grad_anchors + slot / 2 * width + first;
      for (int64_t k = 0; k < count; ++k)
        anchor[k] = (slot % 2 ? anchor[k] : 0) + grad * direction[k];
      if (rows[slot] < 0 || rows[slot] >= candidate_count) continue;
      float* candidate = grad_candidates + rows[slot] * width + first;
      for (int64_t k = 0; k < count; ++k) candidate[k] -= grad * direction[k];
    }
  });
}

template void MiningForward::run<kIsa>() const;
template void MiningBackward::run<kIsa>() const;

}  // namespace cdk
