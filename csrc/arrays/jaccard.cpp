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

// Those of i's list that have i in their own. The list is the columns [begin, begin + n).
SparseRows mutual_sets(Neighbours neighbours, int64_t begin, int64_t n) {
  return build_rows(neighbours.count, [=] {
    return [=](int64_t i, SparseRows& out) {
      const auto list_of = [=](int64_t row) { return std::span(neighbours.row(row) + begin, n); };
      for (const int32_t j : list_of(i)) __builtin_prefetch(list_of(j).data());
      for (const int32_t j : list_of(i)) {
        if (std::count(list_of(j).begin(), list_of(j).end(), static_cast<int32_t>(i))) {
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
  for (const int32_t column : columns_of(by_row, i)) {  // they lie all over memory
    __builtin_prefetch(by_column.columns.data() + by_column.starts[column]);
    __builtin_prefetch(by_column.values.data() + by_column.starts[column]);
  }
  for (int64_t at = by_row.starts[i]; at < by_row.starts[i + 1]; ++at) {
    sum.add(by_column, by_row.columns[at], by_row.values[at]);
  }
  sum.drain(least, [&](int32_t j, float s) { f(j, i == j ? 0 : std::max(0.0f, 1 - s / (2 - s))); });
}

// J <= d where s >= 2 (1 - d) / (2 - d). The rounded J has the last word.
float least_overlap(float distance) { return 2 * (1 - distance) / (2 - distance) - 1e-5f; }

// Joined rows, each set under its lowest row.
class Components {
 public:
  explicit Components(int64_t count) : parents_(count) {
    std::iota(parents_.begin(), parents_.end(), 0);
  }

  int32_t lowest(int32_t i) {
    for (; parents_[i] != i; i = parents_[i]) parents_[i] = parents_[parents_[i]];
    return i;
  }

  void join(int32_t i, int32_t j) {
    const int32_t a = lowest(i), b = lowest(j);
    parents_[std::max(a, b)] = std::min(a, b);
  }

 private:
  std::vector<int32_t> parents_;
};

}  // namespace

SparseRows reciprocal_sets(Neighbours neighbours, const float* distances, int64_t first,
                           int64_t second, int64_t half) {
  const SparseRows cores = mutual_sets(neighbours, 0, first),
                   others = mutual_sets(neighbours, first, second),
                   halves = mutual_sets(neighbours, 0, half);
  return build_rows(neighbours.count, [&] {
    return [&, in_core = std::vector<char>(neighbours.count), members = RowSum(neighbours.count)](
               int64_t i, SparseRows& out) mutable {
      for (const int32_t j : columns_of(cores, i)) in_core[j] = true;
      members.add(cores, i, 1);
      members.add(others, i, 1);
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

JaccardIndex::JaccardIndex(Neighbours averaged, SparseRows sets) {
  parallel_for(averaged.count, kRowCost, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const std::span row(sets.values.data() + sets.starts[i],
                          sets.values.data() + sets.starts[i + 1]);
      double total = 0;
      for (float& value : row) total += value = std::exp(-value);
      for (float& value : row) value /= total;
    }
  });
  const int64_t n = averaged.k;
  by_row_ = build_rows(averaged.count, [&] {
    return [&, sum = RowSum(averaged.count)](int64_t i, SparseRows& out) mutable {
      for (const int32_t j : std::span(averaged.row(i), n)) sum.add(sets, j, 1);
      sum.drain(0, [&](int32_t column, float total) {
        out.columns.push_back(column);
        out.values.push_back(total / n);
      });
    };
  });
  sets = {};
  by_column_ = transposed(by_row_);
}

SparseRows JaccardIndex::graph(float max_distance) const {
  const float least = least_overlap(max_distance);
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

// J is symmetric, so of two core rows the one that finishes later sees that the other is one.
std::vector<int64_t> JaccardIndex::clusters(float eps, int64_t min_samples) const {
  Components components(size());
  std::vector<char> is_core(size());
  std::vector<std::pair<int32_t, int32_t>> fringe;  // a row that is no core, and a neighbour of it
  std::mutex mutex;
  parallel_for(size(), kRowCost, [&](int64_t begin, int64_t end) {
    RowSum sum(size());
    std::vector<int32_t> near;
    for (int64_t i = begin; i < end; ++i) {
      near.clear();
      for_each_overlap(by_row_, by_column_, i, least_overlap(eps), sum, [&](int32_t j, float d) {
        if (d <= eps) near.push_back(j);
      });
      const std::lock_guard lock(mutex);
      is_core[i] = std::ssize(near) >= min_samples;
      for (const int32_t j : near) {
        if (!is_core[i]) fringe.emplace_back(i, j);
        if (is_core[i] && is_core[j]) components.join(i, j);
      }
    }
  });
  std::vector<int64_t> labels(size(), -1);
  for (int64_t i = 0, count = 0; i < size(); ++i) {
    if (is_core[i]) labels[i] = components.lowest(i) == i ? count++ : labels[components.lowest(i)];
  }
  for (const auto& [i, j] : fringe) {
    if (is_core[j] && (labels[i] < 0 || labels[j] < labels[i])) labels[i] = labels[j];
  }
  return labels;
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
