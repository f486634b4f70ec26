// The bindings. Each checks its arrays, then runs without the GIL.
#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <limits>
#include <optional>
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

std::pair<int64_t, int64_t> matrix_shape(const py::array& array, const char* name) {
  require(array.ndim() == 2 && std::max(array.shape(0), array.shape(1)) < INT32_MAX,
          std::string(name) + " as a matrix with sides below 2^31");
  return {array.shape(0), array.shape(1)};
}

Features features_of(const Array<float>& array) {
  const auto [count, width] = matrix_shape(array, "features");
  return {array.data(), count, width};
}

template <class T>
using Optional = std::optional<Array<T>>;

StoredRows stored_rows(const py::array& array, const Optional<float>& lengths) {
  require(array.dtype().kind() == 'f' && array.itemsize() <= 8 &&
              array.dtype().byteorder() == '=' && (array.flags() & py::array::c_style),
          "contiguous features of float16, float32 or float64");
  const auto [count, width] = matrix_shape(array, "features");
  return {array.data(), count, width, array.itemsize(),
          lengths ? shaped(*lengths, "lengths", {count}) : nullptr};
}

KeyLists lists_of(Array<int64_t>& array, int64_t count) {
  const int64_t k = matrix_shape(array, "keys").second;
  const int64_t* keys = shaped(array, "keys", {count, k});
  const auto is_key = [=](int64_t key) { return key == kNoKey || (key & UINT32_MAX) < count; };
  require(std::all_of(keys, keys + count * k, is_key), "keys of the features' rows");
  return {array.mutable_data(), k};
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

void search_cells(const py::array& x, const Optional<float>& lengths, const Array<float>& centre,
                  const Array<int32_t>& members, const Array<int64_t>& starts, int64_t part,
                  int64_t parts, const Optional<int32_t>& cameras, Array<int64_t> same_camera,
                  Array<int64_t> other_cameras, Optional<float> largest,
                  const py::object& progress) {
  const StoredRows rows = stored_rows(x, lengths);
  const int64_t* start = indices(starts, "starts", {starts.size()}, members.size() + 1);
  require(std::is_sorted(start, start + starts.size()), "rising starts");
  require(0 <= part && part < parts, "a part among the parts");
  if (largest) shaped(*largest, "largest", {rows.count});
  const NeighbourSearch search{
      .rows = rows,
      .centre = shaped(centre, "centre", {rows.width}),
      .members = indices(members, "members", {members.size()}, rows.count),
      .starts = start,
      .cells = starts.size() - 1,
      .part = part,
      .parts = parts,
      .cameras = cameras ? shaped(*cameras, "cameras", {rows.count}) : nullptr,
      .same_camera = lists_of(same_camera, rows.count),
      .other_cameras = lists_of(other_cameras, rows.count),
      .largest = largest ? largest->mutable_data() : nullptr,
  };
  run_released([&] { dispatch(search); }, progress);
}

py::tuple nearest_directions(const py::array& x, const Optional<float>& lengths,
                             const Array<float>& centre, const Array<int32_t>& members,
                             const Array<float>& unit_rows, int64_t n) {
  const StoredRows rows = stored_rows(x, lengths);
  const Features directions = features_of(unit_rows);
  require(directions.width == rows.width && 0 < n && n <= directions.count,
          "at least n directions, as wide as the features");
  const int64_t count = members.size();
  Array<int32_t> nearest({count, n});
  Array<float> lowest(count);
  const NearestDirections task{
      .rows = rows,
      .centre = shaped(centre, "centre", {rows.width}),
      .members = indices(members, "members", {count}, rows.count),
      .count = count,
      .directions = directions,
      .n = n,
      .nearest = nearest.mutable_data(),
      .lowest = lowest.mutable_data(),
  };
  run_released([&] { dispatch(task); });
  return py::make_tuple(nearest, lowest);
}

void fill_pair_distances(const py::array& x, const Optional<float>& lengths,
                         const Array<int32_t>& first, const Array<int32_t>& second,
                         Array<float> distances) {
  const StoredRows rows = stored_rows(x, lengths);
  const int64_t pairs = distances.size();
  const PairDistances task{rows, pairs, indices(first, "first", {pairs}, rows.count),
                           indices(second, "second", {pairs}, rows.count),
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
  Array<double> average_precision(queries), inverse_penalty(queries);
  const Ranking<Real> task{distances.data(),
                           queries,
                           gallery,
                           indices(by_identity, "by_identity", {gallery}, gallery),
                           indices(spans, "spans", {queries, 2}, gallery + 1),
                           shaped(query_cameras, "query_cameras", {queries}),
                           shaped(gallery_cameras, "gallery_cameras", {gallery}),
                           first_rank.mutable_data(),
                           average_precision.mutable_data(),
                           inverse_penalty.mutable_data()};
  run_released([&] { dispatch(task); });
  return py::make_tuple(first_rank, average_precision, inverse_penalty);
}

py::tuple sets_of(const Array<int32_t>& nearest, const Array<float>& distances, int64_t first,
                  int64_t second, int64_t half) {
  const Neighbours neighbours = neighbours_of(nearest);
  const float* known = shaped(distances, "distances", {neighbours.count, neighbours.k});
  require(0 <= half && half <= first && 0 <= second && second <= neighbours.k - first,
          "lists within the neighbours' columns");
  return to_tuple(
      run_released([&] { return reciprocal_sets(neighbours, known, first, second, half); }));
}

JaccardIndex make_index(const Array<int32_t>& averaged, const Array<float>& values,
                        const Array<int32_t>& columns, const Array<int64_t>& starts) {
  const Neighbours neighbours = neighbours_of(averaged);
  const int64_t entries = values.size(), count = neighbours.count;
  const int64_t* start = indices(starts, "starts", {count + 1}, entries + 1);
  const int32_t* column = indices(columns, "columns", {entries}, count);
  const float* value = values.data();
  require(neighbours.k > 0 && std::is_sorted(start, start + count + 1),
          "rows to average, and rising starts");
  // This keeps every weight positive, which the sums rely on.
  require(std::all_of(value, value + entries, [](float d) { return 0 <= d && d <= 8; }),
          "distances of unit rows, or scaled by their row's largest");
  return run_released([&] {
    return JaccardIndex(
        neighbours,
        {{start, start + count + 1}, {column, column + entries}, {value, value + entries}});
  });
}

py::tuple graph(const JaccardIndex& index, float max_distance) {
  return to_tuple(run_released([&] { return index.graph(max_distance); }));
}

Array<int64_t> clusters(const JaccardIndex& index, float eps, int64_t min_samples) {
  return to_array(run_released([&] { return index.clusters(eps, min_samples); }));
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
  // What is written to must not be a converted copy.
  m.def("search_cells", &search_cells, py::arg("features"), py::arg("lengths"), py::arg("centre"),
        py::arg("members"), py::arg("starts"), py::arg("part"), py::arg("parts"),
        py::arg("cameras"), py::arg("same_camera").noconvert(),
        py::arg("other_cameras").noconvert(), py::arg("largest").noconvert(), py::arg("progress"));
  m.def("nearest_directions", &nearest_directions);
  m.def("fill_pair_distances", &fill_pair_distances, py::arg("features"), py::arg("lengths"),
        py::arg("first"), py::arg("second"), py::arg("distances").noconvert());
  m.def("distance_block", &distance_block);
  m.def("rank_matches", &rank_matches<float>);
  m.def("rank_matches", &rank_matches<double>);
  m.def("reciprocal_sets", &sets_of);
  py::class_<JaccardIndex>(m, "JaccardIndex")
      .def(py::init(&make_index))
      .def("graph", &graph)
      .def("clusters", &clusters)
      .def("dense_rows", &dense_rows);
}

}  // namespace cdk
