// Turns tensors into the plain pointers that kernels take. Every pointer comes through a check of
// device, dtype, shape and strides, so a raw op called with wrong arguments raises.
#pragma once

#include <algorithm>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "common/device.h"

namespace cdk {

using torch::headeronly::ScalarType;
using torch::stable::Tensor;
using OptionalTensor = std::optional<Tensor>;
using Shape = std::initializer_list<int64_t>;

template <class Sizes>
std::string describe(const Sizes& sizes) {
  std::string text;
  for (const int64_t size : sizes) text += (text.empty() ? "" : ", ") + std::to_string(size);
  return "[" + text + "]";
}

inline int64_t size_of(const Tensor& t, const char* name, int64_t rank, int64_t dim) {
  STD_TORCH_CHECK(t.dim() == rank, name, ": expected ", rank, " dimensions, got shape ",
                  describe(t.sizes()));
  return t.size(dim);
}

inline Dtype dtype_of(const Tensor& t, const char* name) {
  const ScalarType type = t.scalar_type();
  if (type == ScalarType::BFloat16) return Dtype::bfloat16;
  if (type == ScalarType::Half) return Dtype::float16;
  STD_TORCH_CHECK(type == ScalarType::Float, name, ": expected float32, bfloat16 or float16, got ",
                  toString(type));
  return Dtype::float32;
}

inline Activation activation_of(int64_t index) {
  STD_TORCH_CHECK(0 <= index && index <= static_cast<int64_t>(Activation::gelu),
                  "activation: expected 0..7, got ", index);
  return static_cast<Activation>(index);
}

inline ScalarType scalar_type(Dtype dtype) {
  constexpr ScalarType kTypes[] = {ScalarType::Float, ScalarType::BFloat16, ScalarType::Half};
  return kTypes[static_cast<int>(dtype)];
}

inline void* typed_data(const Tensor& t, const char* name, ScalarType type) {
  DeviceScope::check(t, name);
  STD_TORCH_CHECK(t.scalar_type() == type, name, ": expected dtype ", toString(type), ", got ",
                  toString(t.scalar_type()));
  return t.data_ptr();
}

// The data of a contiguous tensor of exactly this shape.
inline void* dense(const Tensor& t, const char* name, Shape shape, ScalarType type) {
  const auto sizes = t.sizes();
  STD_TORCH_CHECK(std::equal(sizes.begin(), sizes.end(), shape.begin(), shape.end()), name,
                  ": expected shape ", describe(shape), ", got ", describe(sizes));
  STD_TORCH_CHECK(t.is_contiguous(), name, ": expected a contiguous tensor, got strides ",
                  describe(t.strides()));
  return typed_data(t, name, type);
}

inline float* floats(const Tensor& t, const char* name, Shape shape) {
  return static_cast<float*>(dense(t, name, shape, ScalarType::Float));
}

inline int64_t* longs(const Tensor& t, const char* name, Shape shape) {
  return static_cast<int64_t*>(dense(t, name, shape, ScalarType::Long));
}

// Python sees std::out_of_range as IndexError.
inline void check_ids(const char* name, const int64_t* ids, int64_t size, int64_t count) {
  const int64_t* bad =
      std::find_if(ids, ids + size, [=](int64_t id) { return id < 0 || id >= count; });
  if (bad == ids + size) return;
  throw std::out_of_range(std::string(name) + ": expected ids in 0.." + std::to_string(count - 1) +
                          ", got " + std::to_string(*bad));
}

inline bool is_channels_last(const Tensor& t) {
  const auto sizes = t.sizes(), strides = t.strides();
  int64_t expected = 1;
  const auto follows = [&](size_t dim) {
    const bool ok = sizes[dim] == 1 || strides[dim] == expected;
    expected *= sizes[dim];
    return ok;
  };
  bool ok = follows(1);
  for (size_t dim = sizes.size() - 1; dim > 1; --dim) ok &= follows(dim);
  return (ok && follows(0)) || t.numel() == 0;
}

inline MapShape map_shape(const Tensor& t, const char* name) {
  const auto sizes = t.sizes();
  STD_TORCH_CHECK(sizes.size() >= 2, name, ": expected [rows, channels, ...], got shape ",
                  describe(sizes));
  int64_t positions = 1;
  for (size_t dim = 2; dim < sizes.size(); ++dim) positions *= sizes[dim];
  // One position or one channel satisfies both layouts; vectors go along the longer side.
  const bool channels_last = positions == 1 || !t.is_contiguous();
  return {sizes[0], sizes[1], positions, channels_last, dtype_of(t, name)};
}

// The data of a feature map with this shape, dtype and layout.
inline void* map_data(const Tensor& t, const char* name, const MapShape& want) {
  const MapShape got = map_shape(t, name);
  STD_TORCH_CHECK(
      got.rows == want.rows && got.channels == want.channels && got.positions == want.positions,
      name, ": expected ", want.rows, " rows, ", want.channels, " channels and ", want.positions,
      " positions, got shape ", describe(t.sizes()));
  STD_TORCH_CHECK(want.channels_last ? is_channels_last(t) : t.is_contiguous(), name,
                  ": expected a ", want.channels_last ? "channels-last" : "contiguous",
                  " tensor, got strides ", describe(t.strides()));
  return typed_data(t, name, scalar_type(want.dtype));
}

// The same for a map that the kernel is about to fill.
inline void* output_map(const Tensor& t, const char* name, const MapShape& want) {
  void* data = map_data(t, name, want);
  if constexpr (!kOnGpu) prefer_huge_pages(data, want.bytes());
  return data;
}

}  // namespace cdk
