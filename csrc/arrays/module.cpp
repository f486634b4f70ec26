// The bindings. Each checks its arrays, then runs without the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>
#include <string>

#include "arrays/params.h"
#include "arrays/pool.h"

namespace py = pybind11;

namespace cdk {
namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style>;

thread_local int64_t configured_threads = 1;

void require(bool holds, const std::string& expectation) {
  if (!holds) throw py::value_error("expected " + expectation);
}

template <class T>
const T* shaped(const Array<T>& array, const char* name, std::vector<int64_t> shape) {
  require(std::equal(shape.begin(), shape.end(), array.shape(), array.shape() + array.ndim()),
          std::string(name) + " of a shape that fits the other arguments");
  return array.data();
}

template <class T>
const T* indices(const Array<T>& array, const char* name, std::vector<int64_t> shape, int64_t end) {
  const T* data = shaped(array, name, shape);
  require(std::all_of(data, data + array.size(), [=](T i) { return 0 <= i && i < end; }),
          std::string(name) + " in 0.." + std::to_string(end - 1));
  return data;
}

template <class T>
std::pair<int64_t, int64_t> matrix_shape(const Array<T>& array, const char* name) {
  require(array.ndim() == 2 && std::max(array.shape(0), array.shape(1)) < INT32_MAX,
          std::string(name) + " as a matrix with sides below 2^31");
  return {array.shape(0), array.shape(1)};
}

Features features_of(const Array<float>& array) {
  const auto [count, width] = matrix_shape(array, "features");
  return {array.data(), count, width};
}

Neighbours neighbours_of(const Array<int32_t>& array) {
  const auto [count, k] = matrix_shape(array, "neighbours");
  return {indices(array, "neighbours", {count, k}, count), count, k};
}

// Runs f without the GIL, which it retakes ten times a second for Ctrl-C and `progress`.
template <class F>
auto run_released(const F& f, const py::object& progress = py::none()) {
  using Clock = std::chrono::steady_clock;
  double done = 0;
  auto last = Clock::now();
  const PoolScope scope(configured_threads, [&](double fraction) {
    if (!std::isnan(fraction)) done = fraction;
    if (Clock::now() - last < std::chrono::milliseconds(100) && fraction != 1) return;
    last = Clock::now();
    const py::gil_scoped_acquire gil;
    if (PyErr_CheckSignals()) throw py::error_already_set();
    if (!progress.is_none()) progress(done);
  });
  const py::gil_scoped_release released;
  return f();
}

template <class T>
Array<T> to_array(std::vector<T>&& values) {
  auto* owned = new std::vector<T>(std::move(values));
  const py::capsule owner(owned, [](void* p) { delete static_cast<std::vector<T>*>(p); });
  return Array<T>(owned->size(), owned->data(), owner);
}

// In the order that scipy.sparse.csr_matrix takes.
py::tuple to_tuple(SparseRows&& rows) {
  return py::make_tuple(to_array(std::move(rows.values)), to_array(std::move(rows.columns)),
                        to_array(std::move(rows.starts)));
}

void configure(int64_t threads, int64_t isa) {
  require(threads > 0 && set_active_isa(isa), "a thread count and a supported instruction set");
  configured_threads = threads;
}

py::tuple nearest_neighbours(const Array<float>& x, const Array<float>& centre, int64_t k,
                             const py::object& progress) {
  const Features features = features_of(x);
  require(0 < k && k <= features.count, "k between 1 and the number of rows");
  Array<int32_t> neighbours({features.count, k});
  Array<float> distances({features.count, k}), largest(features.count);
  const NeighbourSearch search{features,
                               shaped(centre, "centre", {features.width}),
                               k,
                               neighbours.mutable_data(),
                               distances.mutable_data(),
                               largest.mutable_data()};
  run_released([&] { dispatch(search); }, progress);
  return py::make_tuple(neighbours, distances, largest);
}

void fill_pair_distances(const Array<float>& x, const Array<int32_t>& first,
                         const Array<int32_t>& second, Array<float> distances) {
  const Features features = features_of(x);
  const int64_t pairs = distances.size();
  const PairDistances task{features, pairs, indices(first, "first", {pairs}, features.count),
                           indices(second, "second", {pairs}, features.count),
                           distances.mutable_data()};
  run_released([&] { dispatch(task); });
}

Array<float> distance_block(const Array<float>& q, const Array<float>& g,
                            const Array<float>& centre) {
  const Features queries = features_of(q), gallery = features_of(g);
  require(queries.width == gallery.width, "queries and gallery of one width");
  Array<float> out({queries.count, gallery.count});
  const DistanceBlock task{queries, gallery, shaped(centre, "centre", {gallery.width}),
                           out.mutable_data()};
  run_released([&] { dispatch(task); });
  return out;
}

template <class Real>
py::tuple rank_matches(const Array<Real>& distances, const Array<int64_t>& by_identity,
                       const Array<int64_t>& spans, const Array<int64_t>& query_cameras,
                       const Array<int64_t>& gallery_cameras) {
  const auto [queries, gallery] = matrix_shape(distances, "distances");
  Array<int64_t> first_rank(queries);
  Array<double> average_precision(queries);
  const Ranking<Real> task{distances.data(),
                           queries,
                           gallery,
                           indices(by_identity, "by_identity", {gallery}, gallery),
                           indices(spans, "spans", {queries, 2}, gallery + 1),
                           shaped(query_cameras, "query_cameras", {queries}),
                           shaped(gallery_cameras, "gallery_cameras", {gallery}),
                           first_rank.mutable_data(),
                           average_precision.mutable_data()};
  run_released([&] { dispatch(task); });
  return py::make_tuple(first_rank, average_precision);
}

py::tuple expand(const Array<int32_t>& nearest, const Array<float>& distances, int64_t k1,
                 int64_t half) {
  const Neighbours neighbours = neighbours_of(nearest);
  const float* known = shaped(distances, "distances", {neighbours.count, neighbours.k});
  require(0 <= half && half <= k1 && k1 < INT32_MAX, "0 <= half <= k1 < 2^31");
  return to_tuple(run_released([&] { return expanded_sets(neighbours, known, k1, half); }));
}

JaccardIndex make_index(const Array<int32_t>& nearest, int64_t k2, const Array<float>& values,
                        const Array<int32_t>& columns, const Array<int64_t>& starts) {
  const Neighbours neighbours = neighbours_of(nearest);
  const int64_t entries = values.size(), count = neighbours.count;
  const int64_t* start = indices(starts, "starts", {count + 1}, entries + 1);
  const int32_t* column = indices(columns, "columns", {entries}, count);
  const float* value = values.data();
  require(k2 > 0 && std::is_sorted(start, start + count + 1), "a positive k2 and rising starts");
  // This keeps every weight positive, which the sums rely on.
  require(std::all_of(value, value + entries, [](float d) { return 0 <= d && d <= 2; }),
          "distances scaled by their row's largest");
  return run_released([&] {
    return JaccardIndex(
        neighbours, k2,
        {{start, start + count + 1}, {column, column + entries}, {value, value + entries}});
  });
}

py::tuple graph(const JaccardIndex& index, float max_distance) {
  return to_tuple(run_released([&] { return index.graph(max_distance); }));
}

Array<float> dense_rows(const JaccardIndex& index, int64_t begin, int64_t end,
                        int64_t first_column) {
  require(0 <= std::min(begin, first_column) && begin <= end &&
              std::max(end, first_column) <= index.size(),
          "rows and a first column within the matrix");
  Array<float> out({end - begin, index.size() - first_column});
  float* data = out.mutable_data();
  run_released([&] { index.fill_rows(begin, end, first_column, data); });
  return out;
}

}  // namespace

PYBIND11_MODULE(_arrays, m) {
  m.def("configure", &configure);
  m.def("nearest_neighbours", &nearest_neighbours);
  m.def("fill_pair_distances", &fill_pair_distances, py::arg("features"), py::arg("first"),
        py::arg("second"), py::arg("distances").noconvert());
  m.def("distance_block", &distance_block);
  m.def("rank_matches", &rank_matches<float>);
  m.def("rank_matches", &rank_matches<double>);
  m.def("expanded_sets", &expand);
  py::class_<JaccardIndex>(m, "JaccardIndex")
      .def(py::init(&make_index))
      .def("graph", &graph)
      .def("dense_rows", &dense_rows);
}

}  // namespace cdk
