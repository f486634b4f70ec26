// Exact nearest neighbours of every row among all rows, in memory linear in their number.
//
// Each pair is screened once (Note [Screening]) and offered to both of its rows. Round r pairs the
// blocks i and j with i + j = r modulo their number, so no two threads ever share a row.
#include <vector>

#include "arrays/params.h"
#include "common/distance.h"

namespace cdk {
namespace {

constexpr int64_t kBlock = 192;
static_assert(kBlock % kTileRows == 0 && kBlock % kTileColumns == 0);

// The bounds on a candidate's key. They are equal once it has been scored exactly.
struct Candidate {
  float lower, upper;
  int32_t row;
};

// For each row, the candidates that may still be among its k smallest keys. A key is the squared
// distance times `sign`.
class Shortlists {
 public:
  Shortlists(Features features, int64_t padded, int64_t k, float sign)
      : features_(features),
        k_(k),
        capacity_(2 * k + 8),
        sign_(sign),
        candidates_(features.count * capacity_),
        sizes_(features.count),
        limits_(padded, k ? kInfinity : -kInfinity) {}

  // No candidate whose lower bound is above its row's limit can be among the k.
  const float* limits() const { return limits_.data(); }

  void offer(int64_t i, Candidate candidate) {
    Candidate* list = &candidates_[i * capacity_];
    list[sizes_[i]++] = candidate;
    if (sizes_[i] < capacity_) return;
    std::nth_element(list, list + k_ - 1, list + capacity_,
                     [](const Candidate& a, const Candidate& b) { return a.upper < b.upper; });
    const float limit = limits_[i] = list[k_ - 1].upper;
    const auto ruled_out = [=](const Candidate& c) { return c.lower > limit; };
    sizes_[i] = std::remove_if(list, list + capacity_, ruled_out) - list;
    if (sizes_[i] > capacity_ - capacity_ / 8) settle(i);  // too crowded for the bounds to help
  }

  // Leaves the row's k best, exactly scored and in order, and returns them.
  const Candidate* settle(int64_t i) {
    Candidate* list = &candidates_[i * capacity_];
    const auto before = [](const Candidate& a, const Candidate& b) {
      return a.lower < b.lower || (a.lower == b.lower && a.row < b.row);
    };
    std::sort(list, list + sizes_[i], before);
    int64_t kept = 0;
    for (int64_t at = 0; at < sizes_[i]; ++at) {
      Candidate c = list[at];
      if (kept == k_ && c.lower > list[k_ - 1].lower) break;
      if (c.lower != c.upper) {
        const float squared =
            exact_squared_distance(features_.row(i), features_.row(c.row), features_.width);
        c.lower = c.upper = sign_ * squared;
      }
      int64_t to = kept;
      for (; to > 0 && before(c, list[to - 1]); --to) list[to] = list[to - 1];
      list[to] = c;
      kept = std::min(kept + 1, k_);
    }
    sizes_[i] = kept;
    if (kept == k_ && k_) limits_[i] = list[k_ - 1].upper;
    return list;
  }

 private:
  Features features_;
  int64_t k_, capacity_;
  float sign_;
  std::vector<Candidate> candidates_;
  std::vector<int64_t> sizes_;
  std::vector<float> limits_;
};

class Search {
 public:
  explicit Search(const NeighbourSearch& p)
      : screen_(p.centre, p.features.width),
        padded_(round_up(p.features.count, kBlock)),
        rows_(padded_ * screen_.row_stride()),
        panels_(padded_ * screen_.words()),
        steps_(padded_, kNan),
        squared_norms_(padded_, kNan),
        nearest(p.features, padded_, p.k - 1, 1),
        farthest(p.features, padded_, 1, -1) {
    parallel_for(blocks(), kBlock * p.features.width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin * kBlock; i < end * kBlock; ++i) {
        Word* row = rows_.data() + i * screen_.row_stride();
        if (i < p.features.count) {
          const RowScale scale = screen_.quantise(p.features.row(i), row);
          steps_[i] = scale.step;
          squared_norms_[i] = scale.squared_norm;
        } else {
          std::fill_n(row, screen_.words(), 0);
        }
        put_in_panel(row, screen_.words(), i, panels_.data());
      }
    });
  }

  int64_t blocks() const { return padded_ / kBlock; }

  // Screens the pairs (i, j) with i < j, i in one block and j in the same or a later one.
  void compare(int64_t row_block, int64_t column_block) {
    const int64_t stride = screen_.row_stride(), words = screen_.words();
    for (int64_t j = column_block * kBlock; j < (column_block + 1) * kBlock; j += kTileColumns) {
      const int64_t end = std::min((row_block + 1) * kBlock, j + kTileColumns);
      for (int64_t i = row_block * kBlock; i < end; i += kTileRows) {
        IntVec dots[kTileRows][kTileVectors];
        const Word* strip = rows_.data() + i * stride;
        dot_tile<IntVec>(strip, stride, panels_.data() + j * words, words, dots,
                         strip + kTileRows * stride, kTileRows * sizeof(Word));
        for (int r = 0; r < kTileRows; ++r) {
          for (int v = 0; v < kTileVectors; ++v) offer_pairs(i + r, j + v * kLanes, dots[r][v]);
        }
      }
    }
  }

 private:
  CDK_INLINE void offer_pairs(int64_t i, int64_t j, IntVec dots) {
    const Bounds bounds = screen_.bounds(dots, {steps_[i], squared_norms_[i]}, load(&steps_[j]),
                                         load(&squared_norms_[j]));
    const uint32_t later = i < j ? ~0u : i - j + 1 >= kLanes ? 0 : ~0u << (i - j + 1);
    const auto offer_to = [&](Shortlists& lists, Vec lower, Vec upper) {
      const uint32_t to_row = at_most(lower, broadcast(lists.limits()[i])) & later;
      const uint32_t to_columns = at_most(lower, load(lists.limits() + j)) & later;
      if (__builtin_expect(!(to_row | to_columns), 1)) return;
      for_each_bit(to_row, [&](int lane) {
        lists.offer(i, {lower[lane], upper[lane], static_cast<int32_t>(j + lane)});
      });
      for_each_bit(to_columns, [&](int lane) {
        lists.offer(j + lane, {lower[lane], upper[lane], static_cast<int32_t>(i)});
      });
    };
    offer_to(nearest, bounds.lower, bounds.upper);
    offer_to(farthest, -bounds.upper, -bounds.lower);
  }

  Screen screen_;
  int64_t padded_;
  Words rows_, panels_;
  std::vector<float> steps_, squared_norms_;

 public:
  Shortlists nearest, farthest;
};

}  // namespace

template <Isa>
void NeighbourSearch::run() const {
  Search search(*this);
  const int64_t blocks = search.blocks();
  for (int64_t round = 0; round < blocks; ++round) {
    parallel_for(blocks, kBlock * kBlock, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        if (const int64_t j = (round + blocks - i) % blocks; i <= j) search.compare(i, j);
      }
    });
    report_progress((round + 1.0) / blocks);
  }
  parallel_for(features.count, k * features.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Candidate* nearest = search.nearest.settle(i);
      for (int64_t rank = 0; rank < k; ++rank) {
        neighbours[i * k + rank] = rank ? nearest[rank - 1].row : i;
        distances[i * k + rank] = rank ? nearest[rank - 1].lower : 0;
      }
      largest[i] = 0 - search.farthest.settle(i)->lower;
    }
  });
}

template <Isa>
void PairDistances::run() const {
  parallel_for(pairs, features.width, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      if (!std::isnan(distances[i])) continue;
      distances[i] =
          exact_squared_distance(features.row(first[i]), features.row(second[i]), features.width);
    }
  });
}

template void NeighbourSearch::run<kIsa>() const;
template void PairDistances::run<kIsa>() const;

}  // namespace cdk
