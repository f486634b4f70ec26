// The anchors stay in cache as quantised panels while the candidates stream past once, a strip at a
// time. Only the pairs that survive the screen (Note [Screening]) are scored.
#include <vector>

#include "common/amx.h"
#include "mining/anchors.h"
#include "mining/hardest.h"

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

// The candidates that one thread takes.
template <class T>
struct Slice {
  int64_t begin, end;
  Hardest<T> hardest;
};

template <class T, class Screen>
void scan(const MiningForward& p, const Screen& screen, const Anchors<Screen>& anchors,
          Slice<T>& slice) {
  Hardest<T>& hardest = slice.hardest;
  const T* candidates = static_cast<const T*>(p.candidates);
  const int64_t stride = screen.row_stride(), words = screen.words();
  const int64_t padded = padded_anchor_count(p);
  const int64_t strip_bytes = Screen::kRows * p.width * sizeof(T), panels = padded / kTileColumns;
  const int64_t prefetch_step = ceil_div(strip_bytes, std::max<int64_t>(panels * words, 1));
  const bool wide_labels = std::any_of(p.labels, p.labels + p.anchor_count,
                                       [](int64_t label) { return label != digest(label); });
  const Words strip(Screen::kRows * stride);
  std::fill_n(strip.data(), Screen::kRows * stride, 0);
  const typename Screen::Units units{};
  for (int64_t first = slice.begin; first < slice.end; first += Screen::kRows) {
    const int64_t count = std::min<int64_t>(Screen::kRows, slice.end - first);
    RowScale scales[Screen::kRows];
    for (int r = 0; r < count; ++r) {
      scales[r] = screen.quantise(candidates + (first + r) * p.width, strip.data() + r * stride);
    }
    const char* next = reinterpret_cast<const char*>(candidates + (first + count) * p.width);
    for (int64_t column = 0; column < padded; column += kTileColumns) {
      typename Screen::Dots dots;
      const bool narrow = p.anchor_count - column <= kTileColumns / 2;
      const Word* panel = anchors.panel(column);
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
          const Bounds bounds = anchors.bounds(dots[r][v], scales[r], at);
          const IntVec same = anchors.digests(at) == digest(label);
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

// Scores what can still win against the candidates of all slices.
template <class T>
void settle(const MiningForward& p, std::vector<Slice<T>>& slices) {
  for (Slice<T>& slice : slices) slices[0].hardest.take_limits_of(slice.hardest);
  for (Slice<T>& slice : slices) slice.hardest.take_limits_of(slices[0].hardest);
  parallel_for(slices.size(), p.anchor_count * p.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) slices[i].hardest.settle();
  });
}

template <class T, class Screen>
void forward(const MiningForward& p, const Screen& screen) {
  const int64_t m = p.candidate_count, count = std::clamp<int64_t>(m / 32, 1, thread_count());
  std::vector<Slice<T>> slices;
  for (int64_t i = 0; i < count; ++i) {
    slices.push_back({m * i / count, m * (i + 1) / count, Hardest<T>(p)});
  }
  const Anchors anchors(p, screen);
  const int64_t products = p.candidate_count / std::ssize(slices) * p.anchor_count * p.width;
  parallel_for(slices.size(), products / 16, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) scan(p, screen, anchors, slices[i]);
  });
  settle(p, slices);
  parallel_for(p.anchor_count, 6 * p.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      for (const int side : {0, 1}) {
        Scored best;
        for (const Slice<T>& slice : slices) best = std::min(best, slice.hardest.best(side, i));
        write_result<T>(p, i, side, anchors.is_finite(i), std::abs(best.key), best.row);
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
