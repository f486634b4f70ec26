// Query-to-gallery distances, and ranks found by counting instead of sorting.
#include <numeric>
#include <vector>

#include "arrays/params.h"
#include "common/distance.h"

namespace cdk {
namespace {

// Writes row - centre and returns its squared norm.
float centre_row(const float* row, const float* centre, int64_t width, Word* out) {
  Vec squares{};
  for_each_vector(width, [&](int64_t k, auto lanes) {
    const Vec v = load(row + k, lanes) - load(centre + k, lanes);
    *reinterpret_cast<IntVec*>(out + k) = (IntVec)v;
    squares += v * v;
  });
  return sum_lanes(squares);
}

template <class Real, class Predicate>
int64_t count_where(const Real* row, int64_t begin, int64_t end, const Predicate& holds) {
  std::conditional_t<sizeof(Real) == 4, int32_t, int64_t> count = 0;  // as wide as a lane
  for (int64_t j = begin; j < end; ++j) count += holds(row[j]);
  return count;
}

// For each of the sorted `marks`, how many entries of the row come before it.
template <class Real>
std::vector<int64_t> count_ahead(const Real* row, int64_t size,
                                 const std::vector<std::pair<Real, int64_t>>& marks) {
  constexpr size_t kMostPasses = 12 * kLanes;  // beyond this, a search per entry is cheaper
  std::vector<int64_t> ahead(marks.size());
  if (marks.size() <= kMostPasses) {
    for (size_t m = 0; m < marks.size(); ++m) {
      const Real limit = marks[m].first;
      const int64_t at = marks[m].second;
      ahead[m] = count_where(row, 0, at, [=](Real d) { return d <= limit; }) +
                 count_where(row, at, size, [=](Real d) { return d < limit; });
    }
    return ahead;
  }
  for (int64_t j = 0; j < size; ++j) {
    const std::pair entry(row[j], j);
    if (entry < marks.back())
      ++ahead[std::upper_bound(marks.begin(), marks.end(), entry) - marks.begin()];
  }
  std::partial_sum(ahead.begin(), ahead.end(), ahead.begin());
  return ahead;
}

}  // namespace

template <Isa>
void DistanceBlock::run() const {
  constexpr int64_t kChunk =
      8 * kTileRows;  // gallery rows that meet each panel while it is in cache
  const int64_t width = gallery.width, stride = round_up(width, 16) + 16;
  const int64_t padded = round_up(queries.count, kTileColumns);
  const Words panels(padded * width);
  std::vector<float> query_norms(padded);
  parallel_for(padded / kTileColumns, kTileColumns * width, [&](int64_t begin, int64_t end) {
    const Words row(stride);
    for (int64_t i = begin * kTileColumns; i < end * kTileColumns; ++i) {
      query_norms[i] =
          centre_row(i < queries.count ? queries.row(i) : centre, centre, width, row.data());
      put_in_panel(row.data(), width, i, panels.data());
    }
  });

  parallel_for(ceil_div(gallery.count, kChunk), padded * width, [&](int64_t begin, int64_t end) {
    const Words rows(kChunk * stride);
    for (int64_t first = begin * kChunk; first < end * kChunk; first += kChunk) {
      const int64_t count = std::min(kChunk, gallery.count - first);
      float norms[kChunk];
      for (int64_t r = 0; r < kChunk; ++r) {
        norms[r] = centre_row(r < count ? gallery.row(first + r) : centre, centre, width,
                              rows.data() + r * stride);
      }
      for (int64_t column = 0; column < padded; column += kTileColumns) {
        Vec dots[kChunk / kTileRows][kTileRows][kTileVectors];
        for (int64_t r = 0; r < count; r += kTileRows) {
          dot_tile<Vec>(rows.data() + r * stride, stride, panels.data() + column * width, width,
                        dots[r / kTileRows], rows.data(), 0);
        }
        for (int64_t c = 0; c < std::min<int64_t>(kTileColumns, queries.count - column); ++c) {
          float* row = out + (column + c) * gallery.count + first;
          for (int64_t r = 0; r < count; ++r) {
            const float dot = dots[r / kTileRows][r % kTileRows][c / kLanes][c % kLanes];
            row[r] = (query_norms[column + c] + norms[r]) - 2 * dot;
          }
        }
      }
    }
  });
}

template <class Real>
template <Isa>
void Ranking<Real>::run() const {
  parallel_for(queries, gallery, [&](int64_t begin, int64_t end) {
    std::vector<std::pair<Real, int64_t>> own;
    for (int64_t q = begin; q < end; ++q) {
      const Real* row = distances + q * gallery;
      average_precision[q] = inverse_penalty[q] = 0;
      first_rank[q] = count_where(row, 0, gallery, [](Real d) { return d != d; }) ? -1 : 0;
      if (first_rank[q]) continue;
      own.clear();
      for (int64_t at = spans[2 * q]; at < spans[2 * q + 1]; ++at) {
        own.emplace_back(row[by_identity[at]], by_identity[at]);
      }
      std::sort(own.begin(), own.end());
      const std::vector<int64_t> ahead = count_ahead(row, gallery, own);
      int64_t matches = 0, removed = 0;
      for (size_t m = 0; m < own.size(); ++m) {
        if (gallery_cameras[own[m].second] == query_cameras[q]) {
          ++removed;
          continue;
        }
        const int64_t rank = ahead[m] - removed + 1;
        if (++matches == 1) first_rank[q] = rank;
        inverse_penalty[q] = static_cast<double>(matches) / rank;
        average_precision[q] += inverse_penalty[q];
      }
      if (matches) average_precision[q] /= matches;
    }
  });
}

template void DistanceBlock::run<kIsa>() const;
template void Ranking<float>::run<kIsa>() const;
template void Ranking<double>::run<kIsa>() const;

}  // namespace cdk
