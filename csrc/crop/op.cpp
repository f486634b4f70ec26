#include "common/checks.h"
#include "crop/params.h"

namespace cdk {
namespace {

void crop(const Tensor& map, const Tensor& locations, const Tensor& patches, bool backward) {
  const int64_t height = size_of(map, "map", 4, 2), size = size_of(patches, "patches", 4, 2);
  const int64_t landmarks = size_of(locations, "locations", 3, 1);
  MapShape shape = map_shape(map, "map");
  if (shape.positions == 1) shape.channels_last = !patches.is_contiguous();  // it suits both
  MapShape small = shape;
  small.rows *= landmarks;
  small.positions = size * size;
  dispatch(Crop{
      .shape = shape,
      .height = height,
      .width = map.size(3),
      .landmarks = landmarks,
      .size = size,
      .locations = longs(locations, "locations", {shape.rows, landmarks, 2}),
      .map = (backward ? output_map : map_data)(map, "map", shape),
      .patches = (backward ? map_data : output_map)(patches, "patches", small),
      .backward = backward,
  });
}

void crop_forward(Tensor map, Tensor locations, Tensor patches) {
  crop(map, locations, patches, false);
}

void crop_backward(Tensor grad_patches, Tensor locations, Tensor grad_map) {
  crop(grad_map, locations, grad_patches, true);
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def("crop_forward(Tensor map, Tensor locations, Tensor(a!) patches) -> ()");
  m.def("crop_backward(Tensor grad_patches, Tensor locations, Tensor(a!) grad_map) -> ()");
}

CDK_KERNELS(m) {
  m.impl("crop_forward", TORCH_BOX(&crop_forward));
  m.impl("crop_backward", TORCH_BOX(&crop_backward));
}

}  // namespace cdk
