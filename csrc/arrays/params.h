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

// Features as the user stores them. Row i stands for its values in float32, over lengths[i].
struct StoredRows {
  const void* data;
  int64_t count, width;
  int64_t value_bytes;   // 2, 4 or 8: float16, float32 or float64
  const float* lengths;  // or null
};

// A neighbour is a key: the bits of its float32 squared distance, then its row. Keys sort as
// (distance, row) does.
constexpr int64_t kNoKey = INT64_MAX;

// Each row's k smallest keys in rising order, without the row itself; kNoKey where it has fewer.
struct KeyLists {
  int64_t* keys;  // [count, k]
  int64_t k;
};

// Improves the lists by every pair of rows that share a cell. One cell of all rows is the exact
// search. Of `parts` equal shares of the work it does one.
struct NeighbourSearch {
  StoredRows rows;
  const float* centre;
  const int32_t* members;  // the cells' rows, each at most once in a cell
  const int64_t* starts;   // [cells + 1]
  int64_t cells, part, parts;
  const int32_t* cameras;  // or null for one camera
  KeyLists same_camera, other_cameras;
  float* largest;  // [count], or null: the squared distance to the farthest row met

  template <Isa>
  void run() const;
};

// For some rows, the `n` directions that have the largest products with row - centre, best first.
// The products are those of Note [Screening], so near ties may fall either way.
struct NearestDirections {
  StoredRows rows;
  const float* centre;
  const int32_t* members;
  int64_t count;
  Features directions;
  int64_t n;
  int32_t* nearest;  // [count, n]
  float* lowest;     // [count]: the smallest product

  template <Isa>
  void run() const;
};

// Replaces each NaN in `distances` by the exact squared distance of that pair.
struct PairDistances {
  StoredRows rows;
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
  double* inverse_penalty;  // the matches over the rank of the last one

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

// Each row's reciprocal set, in rising order. The neighbours' first `first` columns are one list
// and the next `second` another; j is a member if it and i are in each other's list of one kind.
// With a positive `half` the set is expanded by the sets of that many columns. A member's value is
// its squared distance where `distances` holds it, and NaN otherwise.
SparseRows reciprocal_sets(Neighbours neighbours, const float* distances, int64_t first,
                           int64_t second, int64_t half);

// The weights V after averaging, by row and by column.
class JaccardIndex {
 public:
  // `averaged` lists the rows that each row is the mean of, and `sets` holds each member's
  // distance.
  JaccardIndex(Neighbours averaged, SparseRows sets);

  int64_t size() const { return by_row_.starts.size() - 1; }
  SparseRows graph(float max_distance) const;
  // DBSCAN's labels. The graph is never stored, so a dense one costs time but no memory.
  std::vector<int64_t> clusters(float eps, int64_t min_samples) const;
  // Rows [begin, end) from column `first_column` on, dense.
  void fill_rows(int64_t begin, int64_t end, int64_t first_column, float* out) const;

 private:
  SparseRows by_row_, by_column_;
};

}  // namespace cdk
