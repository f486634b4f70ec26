// Every map is channels-last, but forward also takes contiguous ones in float32. A `window` is the
// algorithm, the filters' side, the stride and the padding. A `weight` is torch's, dense in either
// memory format, and is put in the kernel's order here.
#include <cmath>
#include <memory>
#include <vector>

#include "common/checks.h"
#include "conv/params.h"

namespace cdk {
namespace {

using Window = std::vector<int64_t>;

constexpr int64_t kSparse = 3;  // in a window: the direct algorithm, which may skip zeros

Planes planes_of(const Tensor& t, const char* name) {
  STD_TORCH_CHECK(size_of(t, name, 4, 0) > 0 && t.numel() > 0, name,
                  ": expected at least one value");
  return {t.size(0), t.size(2), t.size(3), t.size(1)};
}

void* data_of(const Tensor& map, const char* name, const Planes& p, Dtype dtype,
              bool channels_last = true) {
  STD_TORCH_CHECK(size_of(map, name, 4, 2) == p.height, name, ": expected a height of ", p.height);
  return map_data(map, name, {p.rows, p.channels, p.height * p.width, channels_last, dtype});
}

// Uninitialised floats for one call, aligned to a cache line.
class Scratch {
 public:
  float* take(int64_t count) {
    float* const data = blocks_.emplace_back(new float[count + kStrip]).get();
    prefer_huge_pages(data, count * sizeof(float));
    return reinterpret_cast<float*>(round_up(reinterpret_cast<intptr_t>(data), 64));
  }

 private:
  std::vector<std::unique_ptr<float[]>> blocks_;
};

// A weight, its gradient or a map, as `count` dense matrices.
struct Matrices {
  int64_t size() const { return count * rows * columns; }
  bool is_its_own_transpose() const { return rows == 1 || columns == 1; }

  float* transpose_to(float* out) const {
    dispatch(Transposition{data, count, rows, columns, rows * columns, columns, out});
    return out;
  }

  float* transposed_data(Scratch& scratch) const {
    return is_its_own_transpose() ? data : transpose_to(scratch.take(size()));
  }

  float* data;
  int64_t count, rows, columns;
};

// [outputs, inputs, taps], or for a channels-last weight [outputs, taps, inputs].
void* weight_data(const Tensor& weight, int64_t outputs, int64_t inputs, int64_t side,
                  Dtype dtype) {
  STD_TORCH_CHECK(size_of(weight, "weight", 4, 2) == side, "weight: expected a side of ", side);
  return map_data(weight, "weight", {outputs, inputs, side * side, !weight.is_contiguous(), dtype});
}

struct Layer {
  Algorithm algorithm;
  Geometry g;
  Scratch scratch;

  Layer(const Window& window, const Tensor& x, const Tensor& y, const Tensor& weight) {
    STD_TORCH_CHECK(window.size() == 4 && 0 <= window[0] && window[0] <= kSparse && 0 < window[2] &&
                        window[2] < 256 && 0 <= window[3] && window[3] < window[1] &&
                        window[1] < 256,
                    "window: expected an algorithm, a side, a stride and a smaller padding, got ",
                    describe(window));
    algorithm = window[0] == kSparse ? Algorithm::direct : static_cast<Algorithm>(window[0]);
    g = {planes_of(x, "x"), planes_of(y, "y"), window[1], window[2], window[3], dtype_of(x, "x")};
    g.skips_zeros = window[0] == kSparse;
    g.taps_last = weight.dim() == 4 && weight.is_contiguous();
    if (algorithm != Algorithm::direct && weight.dim() >= 3) {
      // Packed filters have a term for each tap of each input.
      const int64_t each = weight.size(1) / (weight.dim() == 3 ? g.kernel * g.kernel : 1);
      g.groups = std::max<int64_t>(1, g.in.channels / std::max<int64_t>(1, each));
    }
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
      return g.kernel == 3 && g.stride == 1 && g.padding == 1 && g.in.channels % g.groups == 0 &&
             g.out.channels % g.groups == 0;
    }
    const int64_t width = g.in.channels / g.groups;
    const bool has_side =
        g.kernel == 3 || (width == 1 && g.kernel % 2 && g.kernel <= kWidestDepthwise);
    const bool has_groups = width * g.groups == g.in.channels && g.in.channels == g.out.channels &&
                            (active_isa() == Isa::portable ? 4 : 8) % width == 0;
    return g.dtype == Dtype::float32 &&
           (algorithm == Algorithm::direct || (has_groups && has_side && g.stride <= 2));
  }

  void* map(const Tensor& t, const char* name, const Planes& p) const {
    return data_of(t, name, p, g.dtype);
  }

  float* contiguous_map(const Tensor& t, const char* name, const Planes& p) const {
    STD_TORCH_CHECK(g.dtype == Dtype::float32, name, ": expected a channels-last tensor");
    return static_cast<float*>(data_of(t, name, p, g.dtype, false));
  }

  // The map itself, or a channels-last copy.
  const void* input(const Tensor& t, const char* name, const Planes& p) {
    if (t.dim() != 4 || is_channels_last(t)) return map(t, name, p);
    return Matrices{contiguous_map(t, name, p), p.rows, p.channels, p.height * p.width}
        .transposed_data(scratch);
  }

  void* output(const Tensor& t, const Planes& p) const {
    void* const data = map(t, "out", p);
    prefer_huge_pages(data, t.numel() * t.element_size());
    return data;
  }

  int64_t depth() const { return g.kernel * g.kernel * g.in.channels / g.groups; }

  // A weight or its gradient, as the matrices whose transposes are in the kernel's order.
  // Winograd's kernel takes either format as it is.
  Matrices filters(const Tensor& weight, Dtype dtype) const {
    const int64_t taps = g.kernel * g.kernel, outputs = g.out.channels;
    const int64_t inputs = g.in.channels / g.groups;
    float* const data = static_cast<float*>(weight_data(weight, outputs, inputs, g.kernel, dtype));
    if (algorithm != Algorithm::winograd && g.taps_last) return {data, outputs, inputs, taps};
    return {data, outputs, 1, depth()};
  }

  // With few pixels, packed filters would be read just once. So the kernel packs one panel of them
  // at a time, in cache, and the patches must stay there too.
  bool packs_late() const {
    const int64_t pixels = g.out.pixels();
    return algorithm == Algorithm::direct && pixels <= 256 && pixels * depth() <= 1 << 18;
  }

  // What the kernel reads for forward, or else for the input's gradient.
  const void* prepared(const Tensor& weight, bool is_forward) {
    const Matrices stored = filters(weight, g.dtype);
    if (algorithm == Algorithm::winograd) return stored.data;
    const int64_t outputs = g.out.channels;
    if (is_forward && packs_late()) {
      g.late_runs = stored.columns;
      return stored.data;
    }
    if (is_forward || algorithm == Algorithm::grouped) {
      float* const strips = scratch.take(round_up(outputs, kStrip) * depth());
      dispatch(Packing{stored.data, depth(), outputs, true, strips, stored.columns});
      return strips;
    }
    float* const strips = scratch.take(round_up(depth(), kStrip) * outputs);
    dispatch(Packing{stored.transposed_data(scratch), outputs, depth(), false, strips});
    return strips;
  }

  // What `conv_pack` made.
  const void* packed(const Tensor& strips) {
    const bool is_packable = algorithm != Algorithm::winograd || g.groups == 1;
    STD_TORCH_CHECK(is_packable && g.dtype == Dtype::float32, "weight: expected 4 dimensions");
    g.is_packed = true;
    return floats(strips, "weight", {ceil_div(g.out.channels, kStrip), depth(), kStrip});
  }

  // Folds a bias and then a norm, which is empty or its mean, variance, weight and bias.
  Epilogue folded(const OptionalTensor& bias, const std::vector<Tensor>& norm, double eps) {
    const int64_t outputs = g.out.channels;
    const float* const before = bias ? floats(*bias, "bias", {outputs}) : nullptr;
    if (norm.empty()) return {nullptr, before};
    STD_TORCH_CHECK(norm.size() == 4, "norm: expected 4 vectors, got ", norm.size());
    const float *mean = floats(norm[0], "norm", {outputs}),
                *variance = floats(norm[1], "norm", {outputs});
    const float *gain = floats(norm[2], "norm", {outputs}),
                *after = floats(norm[3], "norm", {outputs});
    float *const scale = scratch.take(outputs), *const shift = scratch.take(outputs);
    for (int64_t c = 0; c < outputs; ++c) {
      const double factor = gain[c] / std::sqrt(variance[c] + eps);
      scale[c] = factor;
      shift[c] = factor * ((before ? before[c] : 0.0) - mean[c]) + after[c];
    }
    return {scale, shift};
  }

  template <template <Algorithm> class Pass, class... Fields>
  void run(Fields... fields) const {
    if (algorithm == Algorithm::direct) return dispatch(Pass<Algorithm::direct>{g, fields...});
    if (algorithm == Algorithm::grouped) return dispatch(Pass<Algorithm::grouped>{g, fields...});
    dispatch(Pass<Algorithm::winograd>{g, fields...});
  }
};

// The strips of forward's product. Its terms go tap by tap, or with `taps_last` input by input.
void conv_pack(Tensor weight, bool taps_last, Tensor out) {
  const int64_t side = size_of(weight, "weight", 4, 2), taps = side * side;
  const int64_t outputs = weight.size(0), inputs = weight.size(1);
  float* const strips = floats(out, "out", {ceil_div(outputs, kStrip), taps * inputs, kStrip});
  float* data = static_cast<float*>(weight_data(weight, outputs, inputs, side, Dtype::float32));
  const int64_t runs = weight.is_contiguous() == taps_last ? 1 : taps_last ? inputs : taps;
  dispatch(Packing{data, taps * inputs, outputs, true, strips, runs});
}

// `weight` may also be what `conv_pack` made.
void conv_forward(Tensor x, Tensor weight, Window window, OptionalTensor bias,
                  std::vector<Tensor> norm, double eps, OptionalTensor residual, int64_t activation,
                  OptionalTensor slopes, Tensor out, OptionalTensor moments) {
  Layer layer(window, x, out, weight);
  const int64_t outputs = layer.g.out.channels;
  STD_TORCH_CHECK(!moments || layer.algorithm != Algorithm::winograd,
                  "moments: expected none with winograd");
  Epilogue epilogue = layer.folded(bias, norm, eps);
  epilogue.slopes = slopes ? floats(*slopes, "slopes", {outputs}) : nullptr;
  epilogue.residual = residual ? layer.input(*residual, "residual", layer.g.out) : nullptr;
  epilogue.activation = activation_of(activation);
  const void* const filters =
      weight.dim() == 3 ? layer.packed(weight) : layer.prepared(weight, true);
  const auto convolve_into = [&](void* map) {
    layer.run<Convolution>(layer.input(x, "x", layer.g.in), filters, epilogue, map,
                           moments ? floats(*moments, "moments", {2, outputs}) : nullptr);
  };
  const Planes& p = layer.g.out;
  if (is_channels_last(out)) return convolve_into(layer.output(out, p));
  float* const contiguous = layer.contiguous_map(out, "out", p);
  const Matrices sums{layer.scratch.take(out.numel()), p.rows, p.height * p.width, outputs};
  convolve_into(sums.data);
  sums.transpose_to(contiguous);
}

void conv_input_gradient(Tensor upstream, Tensor weight, Window window, Tensor out) {
  Layer layer(window, out, upstream, weight);
  layer.run<InputGradient>(layer.map(upstream, "upstream", layer.g.out),
                           layer.prepared(weight, false), layer.output(out, layer.g.in));
}

void conv_filter_gradient(Tensor x, Tensor upstream, Window window, Tensor out) {
  Layer layer(window, x, upstream, out);
  const Matrices wanted = layer.filters(out, Dtype::float32);
  prefer_huge_pages(wanted.data, wanted.size() * sizeof(float));
  const bool is_ordered = wanted.is_its_own_transpose();
  float* const sums = is_ordered ? wanted.data : layer.scratch.take(wanted.size());
  layer.run<FilterGradient>(layer.map(x, "x", layer.g.in),
                            layer.map(upstream, "upstream", layer.g.out), sums);
  if (!is_ordered)
    Matrices{sums, wanted.count, wanted.columns, wanted.rows}.transpose_to(wanted.data);
}

void max_pool(Tensor x, int64_t side, int64_t stride, int64_t padding, Tensor out) {
  STD_TORCH_CHECK(0 <= padding && padding < side && side < 256 && 0 < stride && stride < 256,
                  "expected a side, a stride and a smaller padding, got ", side, ", ", stride,
                  " and ", padding);
  const Geometry g{planes_of(x, "x"), planes_of(out, "out"), side, stride, padding, Dtype::float32};
  const auto starts_within = [&](int64_t from, int64_t to) {
    return (to - 1) * stride - padding < from;
  };
  STD_TORCH_CHECK(g.in.rows == g.out.rows && g.in.channels == g.out.channels &&
                      starts_within(g.in.height, g.out.height) &&
                      starts_within(g.in.width, g.out.width),
                  "expected the shapes of a pool's two sides, got ", describe(x.sizes()), " and ",
                  describe(out.sizes()));
  float* const map = static_cast<float*>(data_of(out, "out", g.out, g.dtype));
  prefer_huge_pages(map, out.numel() * sizeof(float));
  dispatch(MaxPool{g, static_cast<const float*>(data_of(x, "x", g.in, g.dtype)), map});
}

// x is in the other memory format. It may have gaps between its images, and between its channels
// (if contiguous) or pixels (if channels-last).
void transpose_map(Tensor x, bool to_channels_last, Tensor out) {
  const Planes p = planes_of(x, "x");
  const auto strides = x.strides();
  STD_TORCH_CHECK(strides[to_channels_last ? 3 : 1] == 1 && strides[2] == p.width * strides[3],
                  "x: expected the other memory format, got strides ", describe(strides));
  const int64_t area = p.height * p.width;
  const MapShape shape{p.rows, p.channels, area, to_channels_last, Dtype::float32};
  STD_TORCH_CHECK(size_of(out, "out", 4, 2) == p.height, "out: expected a height of ", p.height);
  dispatch(Transposition{static_cast<const float*>(typed_data(x, "x", ScalarType::Float)), p.rows,
                         to_channels_last ? p.channels : area, to_channels_last ? area : p.channels,
                         strides[0], strides[to_channels_last ? 1 : 3],
                         static_cast<float*>(output_map(out, "out", shape))});
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def("conv_pack(Tensor weight, bool taps_last, Tensor(a!) out) -> ()");
  m.def(
      "conv_forward(Tensor x, Tensor weight, int[] window, Tensor? bias, Tensor[] norm, float eps, "
      "Tensor? residual, int activation, Tensor? slopes, Tensor(a!) out, Tensor(b!)? moments) -> "
      "()");
  m.def("conv_input_gradient(Tensor upstream, Tensor weight, int[] window, Tensor(a!) out) -> ()");
  m.def("conv_filter_gradient(Tensor x, Tensor upstream, int[] window, Tensor(a!) out) -> ()");
  m.def("max_pool(Tensor x, int side, int stride, int padding, Tensor(a!) out) -> ()");
  m.def("transpose_map(Tensor x, bool to_channels_last, Tensor(a!) out) -> ()");
}

CDK_KERNELS(m) {
  m.impl("conv_pack", TORCH_BOX(&conv_pack));
  m.impl("conv_forward", TORCH_BOX(&conv_forward));
  m.impl("conv_input_gradient", TORCH_BOX(&conv_input_gradient));
  m.impl("conv_filter_gradient", TORCH_BOX(&conv_filter_gradient));
  m.impl("max_pool", TORCH_BOX(&max_pool));
  m.impl("transpose_map", TORCH_BOX(&transpose_map));
}

}  // namespace cdk
