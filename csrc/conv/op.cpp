// Every map is channels-last. A `window` is the algorithm, the
// filters' side, the stride and the padding.
#include <vector>

#include "common/checks.h"
#include "conv/params.h"

namespace cdk {
namespace {

using Window = std::vector<int64_t>;

Planes planes_of(const Tensor& t, const char* name) {
  STD_TORCH_CHECK(size_of(t, name, 4, 0) > 0 && t.numel() > 0, name,
                  ": expected at least one value");
  return {t.size(0), t.size(2), t.size(3), t.size(1)};
}

struct Layer {
  Algorithm algorithm;
  Geometry g;

  Layer(const Window& window, const Tensor& x, const Tensor& y, const Tensor& filters) {
    STD_TORCH_CHECK(window.size() == 4 && 0 <= window[0] && window[0] <= 2 && 0 < window[2] &&
                        window[2] < 256 && 0 <= window[3] && window[3] < window[1] &&
                        window[1] < 256,
                    "window: expected an algorithm, a side, a stride and a smaller padding, got ",
                    describe(window));
    algorithm = static_cast<Algorithm>(window[0]);
    g = {planes_of(x, "x"), planes_of(y, "y"), window[1], window[2], window[3], dtype_of(x, "x")};
    g.taps_last = algorithm == Algorithm::winograd && filters.dim() == 4 && filters.size(3) == 3;
    const auto gives = [&](int64_t from, int64_t to) {
      return from + 2 * g.padding >= g.kernel &&
             to == (from + 2 * g.padding - g.kernel) / g.stride + 1;
    };
    STD_TORCH_CHECK(g.in.rows == g.out.rows && gives(g.in.height, g.out.height) &&
                        gives(g.in.width, g.out.width),
                    "expected the shapes of a convolution's two sides, got ", describe(x.sizes()),
                    " and ", describe(y.sizes()));
    STD_TORCH_CHECK(is_supported(), "expected a layer that the algorithm supports, got ",
                    describe(window), " from ", g.in.channels, " to ", g.out.channels, " channels");
  }

  bool is_supported() const {
    if (algorithm == Algorithm::winograd) {
      return g.kernel == 3 && g.stride == 1 && g.padding == 1 && g.in.channels % 16 == 0 &&
             g.out.channels % 16 == 0;
    }
    const bool has_depthwise_form = g.in.channels == g.out.channels && g.stride <= 2 &&
                                    (g.kernel == 3 || g.kernel == 5 || g.kernel == 7);
    return g.dtype == Dtype::float32 && (algorithm == Algorithm::direct || has_depthwise_form);
  }

  void* map(const Tensor& t, const char* name, const Planes& p) const {
    STD_TORCH_CHECK(size_of(t, name, 4, 2) == p.height, name, ": expected a height of ", p.height);
    return map_data(t, name, {p.rows, p.channels, p.height * p.width, true, g.dtype});
  }

  void* output(const Tensor& t, const Planes& p) const {
    void* const data = map(t, "out", p);
    prefer_huge_pages(data, t.numel() * t.element_size());
    return data;
  }

  int64_t depth() const { return g.kernel * g.kernel * g.in.channels; }

  // The filters or their gradient, in the form that the algorithm has before any packing.
  void* unpacked(const Tensor& t, ScalarType type) const {
    const int64_t k = g.kernel, inputs = g.in.channels, outputs = g.out.channels;
    if (algorithm == Algorithm::depthwise) return dense(t, "filters", {k, k, inputs}, type);
    if (g.taps_last) return dense(t, "filters", {outputs, inputs, k, k}, type);
    return dense(t, "filters", {outputs, k, k, inputs}, type);
  }

  void* filters(const Tensor& t, int64_t terms, int64_t columns) const {
    if (algorithm != Algorithm::direct && !g.is_packed) return unpacked(t, scalar_type(g.dtype));
    return floats(t, "filters", {ceil_div(columns, kStrip), terms, kStrip});
  }

  template <template <Algorithm> class Pass, class... Fields>
  void run(Fields... fields) const {
    if (algorithm == Algorithm::direct) return dispatch(Pass<Algorithm::direct>{g, fields...});
    if (algorithm == Algorithm::depthwise)
      return dispatch(Pass<Algorithm::depthwise>{g, fields...});
    dispatch(Pass<Algorithm::winograd>{g, fields...});
  }
};

void conv_pack(Tensor matrix, bool is_transposed, Tensor out) {
  const int64_t depth = size_of(matrix, "matrix", 2, is_transposed),
                columns = matrix.size(!is_transposed);
  dispatch(Packing{floats(matrix, "matrix", {matrix.size(0), matrix.size(1)}), depth, columns,
                   is_transposed, floats(out, "out", {ceil_div(columns, kStrip), depth, kStrip})});
}

void conv_forward(Tensor x, Tensor filters, Window window, OptionalTensor scale,
                  OptionalTensor shift, OptionalTensor residual, int64_t activation,
                  OptionalTensor slopes, Tensor out, OptionalTensor moments) {
  Layer layer(window, x, out, filters);
  layer.g.is_packed = layer.algorithm == Algorithm::winograd && layer.g.dtype == Dtype::float32 &&
                      filters.dim() == 3;
  const int64_t outputs = layer.g.out.channels;
  const auto vector = [&](const OptionalTensor& t, const char* name) {
    return t ? floats(*t, name, {outputs}) : nullptr;
  };
  STD_TORCH_CHECK(!moments || layer.algorithm != Algorithm::winograd,
                  "moments: expected none with winograd");
  const Epilogue epilogue{vector(scale, "scale"), vector(shift, "shift"), vector(slopes, "slopes"),
                          residual ? layer.map(*residual, "residual", layer.g.out) : nullptr,
                          activation_of(activation)};
  layer.run<Convolution>(layer.map(x, "x", layer.g.in),
                         layer.filters(filters, layer.depth(), outputs), epilogue,
                         layer.output(out, layer.g.out),
                         moments ? floats(*moments, "moments", {2, outputs}) : nullptr);
}

void conv_input_gradient(Tensor upstream, Tensor filters, Window window, Tensor out) {
  const Layer layer(window, out, upstream, filters);
  layer.run<InputGradient>(layer.map(upstream, "upstream", layer.g.out),
                           layer.filters(filters, layer.g.out.channels, layer.depth()),
                           layer.output(out, layer.g.in));
}

void conv_filter_gradient(Tensor x, Tensor upstream, Window window, Tensor out) {
  const Layer layer(window, x, upstream, out);
  float* const data = static_cast<float*>(layer.unpacked(out, ScalarType::Float));
  prefer_huge_pages(data, out.numel() * sizeof(float));
  layer.run<FilterGradient>(layer.map(x, "x", layer.g.in),
                            layer.map(upstream, "upstream", layer.g.out), data);
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def("conv_pack(Tensor matrix, bool is_transposed, Tensor(a!) out) -> ()");
  m.def(
      "conv_forward(Tensor x, Tensor filters, int[] window, Tensor? scale, Tensor? shift, "
      "Tensor? residual, int activation, Tensor? slopes, Tensor(a!) out, Tensor(b!)? moments) -> "
      "()");
  m.def("conv_input_gradient(Tensor upstream, Tensor filters, int[] window, Tensor(a!) out) -> ()");
  m.def("conv_filter_gradient(Tensor x, Tensor upstream, int[] window, Tensor(a!) out) -> ()");
}

CDK_KERNELS(m) {
  m.impl("conv_pack", TORCH_BOX(&conv_pack));
  m.impl("conv_forward", TORCH_BOX(&conv_forward));
  m.impl("conv_input_gradient", TORCH_BOX(&conv_input_gradient));
  m.impl("conv_filter_gradient", TORCH_BOX(&conv_filter_gradient));
}

}  // namespace cdk
