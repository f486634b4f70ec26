// Retrieval routines over plain arrays. They make up a pybind11 module with no torch in it.
// Rows are numbered in int32; every product of an index and a size is int64.
#pragma once

#include <vector>

#include "common/runtime.h"

namespace cdk {

// Tells the caller how far a long routine is. Throws if the user has pressed Ctrl-C.
void report_progress(double fraction);

struct Features {
  const float* data;
  int64_t count, width;

  const float* row(int64_t i) const { return data + i * width; }
};

// Each row's k nearest rows by (float32 squared distance, index), itself first.
struct NeighbourSearch {
  Features features;
  const float* centre;
  int64_t k;
  int32_t* neighbours;  // [count, k]
  float* distances;     // [count, k]
  float* largest;       // [count]: the squared distance to the farthest row

  template <Isa>
  void run() const;
};

// Replaces each NaN in `distances` by the exact squared distance of that pair.
struct PairDistances {
  Features features;
  int64_t pairs;
  const int32_t *first, *second;
  float* distances;

  template <Isa>
  void run() const;
};

// All squared distances in float32. Each is summed in one fixed order, so its bits depend on
// neither the block that it is asked for in nor the thread count.
struct DistanceBlock {
  Features queries, gallery;
  const float* centre;
  float* out;  // [queries, gallery]

  template <Isa>
  void run() const;
};

// Where each query's matches rank in its row of distances.
template <class Real>
struct Ranking {
  const Real* distances;  // [queries, gallery]
  int64_t queries, gallery;
  const int64_t* by_identity;  // gallery rows, grouped by identity
  const int64_t* spans;        // [queries, 2]: each query's own identity within by_identity
  const int64_t *query_cameras, *gallery_cameras;
  int64_t* first_rank;  // from 1; 0 for a query with no match, -1 for a row with a NaN
  double* average_precision;

  template <Isa>
  void run() const;
};

struct SparseRows {
  std::vector<int64_t> starts;
  std::vector<int32_t> columns;
  std::vector<float> values;
};

struct Neighbours {
  const int32_t* data;
  int64_t count, k;

  const int32_t* row(int64_t i) const { return data + i * k; }
};

// Each row's expanded k-reciprocal set, in rising order. A member's value is its squared distance
// where `distances` holds it, and NaN otherwise.
SparseRows expanded_sets(Neighbours neighbours, const float* distances, int64_t k1, int64_t half);

// The weights V after averaging over k2 neighbours, by row and by column.
class JaccardIndex {
 public:
  // `sets` holds each member's scaled distance.
  JaccardIndex(Neighbours neighbours, int64_t k2, SparseRows sets);

  int64_t size() const { return by_row_.starts.size() - 1; }
  SparseRows graph(float max_distance) const;
  // Rows [begin, end) from column `first_column` on, dense.
  void fill_rows(int64_t begin, int64_t end, int64_t first_column, float* out) const;

 private:
  SparseRows by_row_, by_column_;
};

}  // namespace cdk
