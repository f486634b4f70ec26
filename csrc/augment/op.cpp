#include <vector>

#include "augment/params.h"
#include "common/checks.h"

namespace cdk {
namespace {

void augment(Tensor images, Tensor rows, OptionalTensor seeds, std::vector<double> levels, bool bgr,
             int64_t pad, double flip, double erase, Tensor out) {
  const int64_t count = size_of(images, "images", 4, 0), outputs = size_of(out, "out", 4, 0);
  const int64_t source_height = images.size(1), source_width = images.size(2);
  const int64_t height = out.size(2), width = out.size(3);
  STD_TORCH_CHECK(levels.size() == 9, "levels: expected a scale, shift and fill for each channel");
  STD_TORCH_CHECK(0 <= pad && pad < (1 << 20), "pad: expected 0 to 2^20, got ", pad);
  STD_TORCH_CHECK(0 < height && height <= source_height && 0 < width && width <= source_width,
                  "out: expected a window within the images, got shape ", describe(out.sizes()));
  MapShape shape = map_shape(out, "out");
  shape.channels = 3;
  AugmentImages params{
      .images = static_cast<const uint8_t*>(
          dense(images, "images", {count, source_height, source_width, 3}, ScalarType::Byte)),
      .source_height = source_height,
      .source_width = source_width,
      .rows = longs(rows, "rows", {outputs}),
      .seeds = seeds ? longs(*seeds, "seeds", {outputs}) : nullptr,
      .bgr = bgr,
      .pad = pad,
      .flip = flip,
      .erase = erase,
      .shape = shape,
      .height = height,
      .width = width,
      .out = output_map(out, "out", shape),
  };
  check_ids("rows", params.rows, outputs, count);
  std::copy_n(levels.begin(), 3, params.scale);
  std::copy_n(levels.begin() + 3, 3, params.shift);
  std::copy_n(levels.begin() + 6, 3, params.fill);
  dispatch(params);
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "augment(Tensor images, Tensor rows, Tensor? seeds, float[] levels, bool bgr, int pad, "
      "float flip, float erase, Tensor(a!) out) -> ()");
}

CDK_KERNELS(m) { m.impl("augment", TORCH_BOX(&augment)); }

}  // namespace cdk
