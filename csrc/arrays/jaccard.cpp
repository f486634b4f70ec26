// The k-reciprocal Jaccard distance (Zhong et al., CVPR 2017) on sparse rows.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <mutex>
#include <numeric>
#include <span>

#include "arrays/params.h"

namespace cdk {
namespace {

constexpr int64_t kRowCost = 1024;

// Builds a sparse matrix in parallel. make_worker() gives each chunk of rows its own scratch, as a
// function (row, out) that appends the row's columns and values.
template <class MakeWorker>
SparseRows build_rows(int64_t count, const MakeWorker& make_worker) {
  SparseRows all{std::vector<int64_t>(count + 1), {}, {}};
  std::map<int64_t, SparseRows> chunks;
  std::mutex mutex;
  parallel_for(count, kRowCost, [&](int64_t begin, int64_t end) {
    auto append_row = make_worker();
    SparseRows chunk;
    for (int64_t i = begin; i < end; ++i) {
      const int64_t before = chunk.columns.size();
      append_row(i, chunk);
      all.starts[i + 1] = chunk.columns.size() - before;
    }
    const std::lock_guard lock(mutex);
    chunks[begin] = std::move(chunk);
  });
  std::partial_sum(all.starts.begin(), all.starts.end(), all.starts.begin());
  all.columns.reserve(all.starts.back());
  all.values.reserve(all.starts.back());
  for (auto& [begin, chunk] : chunks) {
    all.columns.insert(all.columns.end(), chunk.columns.begin(), chunk.columns.end());
    all.values.insert(all.values.end(), chunk.values.begin(), chunk.values.end());
    chunk = {};
  }
  return all;
}

std::span<const int32_t> columns_of(const SparseRows& rows, int64_t i) {
  return {rows.columns.data() + rows.starts[i], rows.columns.data() + rows.starts[i + 1]};
}

// Sums positive values by column, and remembers which columns it has touched.
class RowSum {
 public:
  explicit RowSum(int64_t count) : sums_(count), touched_(count + 1) {}

  // Adds min(limit, value) for each entry of row i.
  void add(const SparseRows& rows, int64_t i, float limit) {
    int64_t used = used_;
    for (int64_t at = rows.starts[i]; at < rows.starts[i + 1]; ++at) {
      const int32_t column = rows.columns[at];
      touched_[used] = column;
      used += sums_[column] == 0;
      sums_[column] += std::min(limit, rows.values[at]);
    }
    used_ = used;
  }

  // Calls f(column, sum) in rising order for the sums of at least `least`, and starts afresh.
  template <class F>
  void drain(float least, const F& f) {
    int64_t kept = 0;
    for (int64_t at = 0; at < used_; ++at) {
      const int32_t column = touched_[at];
      if (sums_[column] >= least) {
        touched_[kept++] = column;
      } else {
        sums_[column] = 0;
      }
    }
    std::sort(touched_.begin(), touched_.begin() + kept);
    for (int64_t at = 0; at < kept; ++at) {
      f(touched_[at], sums_[touched_[at]]);
      sums_[touched_[at]] = 0;
    }
    used_ = 0;
  }

 private:
  std::vector<float> sums_;
  std::vector<int32_t> touched_;
  int64_t used_ = 0;
};

// R(i, k): those of i's k + 1 nearest that have i among their own k + 1 nearest.
SparseRows reciprocal_sets(Neighbours neighbours, int64_t k) {
  const int64_t n = std::min(k + 1, neighbours.k);
  return build_rows(neighbours.count, [=] {
    return [=](int64_t i, SparseRows& out) {
      for (const int32_t j : std::span(neighbours.row(i), n)) {
        if (std::count(neighbours.row(j), neighbours.row(j) + n, static_cast<int32_t>(i))) {
          out.columns.push_back(j);
          out.values.push_back(1);
        }
      }
    };
  });
}

SparseRows transposed(const SparseRows& rows) {
  const int64_t count = rows.starts.size() - 1, entries = rows.columns.size();
  SparseRows out{std::vector<int64_t>(count + 1), std::vector<int32_t>(entries),
                 std::vector<float>(entries)};
  for (const int32_t column : rows.columns) ++out.starts[column + 1];
  std::partial_sum(out.starts.begin(), out.starts.end(), out.starts.begin());
  std::vector<int64_t> next = out.starts;
  for (int64_t i = 0; i < count; ++i) {
    for (int64_t at = rows.starts[i]; at < rows.starts[i + 1]; ++at) {
      const int64_t to = next[rows.columns[at]]++;
      out.columns[to] = i;
      out.values[to] = rows.values[at];
    }
  }
  return out;
}

// Calls f(j, J(i, j)) for the rows j whose overlap s = sum_l min(V[i, l], V[j, l]) reaches `least`.
// Both (i, j) and (j, i) add their terms by rising l, so J is symmetric to the bit.
template <class F>
void for_each_overlap(const SparseRows& by_row, const SparseRows& by_column, int64_t i, float least,
                      RowSum& sum, const F& f) {
  for (int64_t at = by_row.starts[i]; at < by_row.starts[i + 1]; ++at) {
    sum.add(by_column, by_row.columns[at], by_row.values[at]);
  }
  sum.drain(least, [&](int32_t j, float s) { f(j, i == j ? 0 : std::max(0.0f, 1 - s / (2 - s))); });
}

}  // namespace

SparseRows expanded_sets(Neighbours neighbours, const float* distances, int64_t k1, int64_t half) {
  const SparseRows cores = reciprocal_sets(neighbours, k1),
                   halves = reciprocal_sets(neighbours, half);
  return build_rows(neighbours.count, [&] {
    return [&, in_core = std::vector<char>(neighbours.count), members = RowSum(neighbours.count)](
               int64_t i, SparseRows& out) mutable {
      for (const int32_t j : columns_of(cores, i)) in_core[j] = true;
      members.add(cores, i, 1);
      for (const int32_t j : columns_of(cores, i)) {
        size_t shared = 0;
        for (const int32_t l : columns_of(halves, j)) shared += in_core[l];
        if (3 * shared > 2 * columns_of(halves, j).size()) members.add(halves, j, 1);
      }
      for (const int32_t j : columns_of(cores, i)) in_core[j] = false;
      const int32_t* known = neighbours.row(i);
      members.drain(0, [&](int32_t j, float) {
        const int64_t rank = std::find(known, known + neighbours.k, j) - known;
        out.columns.push_back(j);
        out.values.push_back(rank < neighbours.k ? distances[i * neighbours.k + rank]
                                                 : std::numeric_limits<float>::quiet_NaN());
      });
    };
  });
}

JaccardIndex::JaccardIndex(Neighbours neighbours, int64_t k2, SparseRows sets) {
  parallel_for(neighbours.count, kRowCost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const std::span row(sets.values.data() + sets.starts[i],
                          sets.values.data() + sets.starts[i + 1]);
      double total = 0;
      for (float& value : row) total += value = std::exp(-value);
      for (float& value : row) value /= total;
    }
  });
  const int64_t n = std::min(k2, neighbours.k);
  by_row_ = build_rows(neighbours.count, [&] {
    return [&, sum = RowSum(neighbours.count)](int64_t i, SparseRows& out) mutable {
      for (const int32_t j : std::span(neighbours.row(i), n)) sum.add(sets, j, 1);
      sum.drain(0, [&](int32_t column, float total) {
        out.columns.push_back(column);
        out.values.push_back(total / n);
      });
    };
  });
  by_column_ = transposed(by_row_);
}

SparseRows JaccardIndex::graph(float max_distance) const {
  // J <= d where s >= 2 (1 - d) / (2 - d). The rounded J has the last word.
  const float least = 2 * (1 - max_distance) / (2 - max_distance) - 1e-5f;
  return build_rows(size(), [&] {
    return [&, sum = RowSum(size())](int64_t i, SparseRows& out) mutable {
      for_each_overlap(by_row_, by_column_, i, least, sum, [&](int32_t j, float distance) {
        if (distance > max_distance) return;
        out.columns.push_back(j);
        out.values.push_back(distance);
      });
    };
  });
}

void JaccardIndex::fill_rows(int64_t begin, int64_t end, int64_t first_column, float* out) const {
  const int64_t width = size() - first_column;
  parallel_for(end - begin, kRowCost, [&](int64_t first, int64_t last) {
    RowSum sum(size());
    for (int64_t r = first; r < last; ++r) {
      std::fill_n(out + r * width, width, 1.0f);
      for_each_overlap(by_row_, by_column_, begin + r, 0, sum, [&](int32_t j, float distance) {
        if (j >= first_column) out[r * width + j - first_column] = distance;
      });
    }
  });
}

}  // namespace cdk
