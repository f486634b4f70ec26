// Both layouts are a stack of planes whose cells are `depth` adjacent values: one plane per channel
// with a depth of 1, or one per image with a depth of C. A patch's row is then one run in memory.
#include <vector>

#include "common/simd.h"
#include "crop/params.h"

namespace cdk {
namespace {

// The part of a patch's side that lies within the map, and the map's cell under its first.
struct Overlap {
  Overlap(int64_t centre, int64_t size, int64_t side) {
    origin = std::clamp(centre, -size, side + size) - size / 2;
    begin = std::clamp<int64_t>(-origin, 0, size);
    end = std::clamp(side - origin, begin, size);
  }
  int64_t origin, begin, end;
};

template <class T>
CDK_FLATTEN void crop_planes(const Crop& p, int64_t depth, int64_t begin, int64_t end) {
  const int64_t per_image = p.shape.channels / depth, size = p.size;
  const int64_t plane_size = p.shape.positions * depth, patch_size = size * size * depth;
  std::vector<float> sums(p.backward ? plane_size + kLanes : 0);  // rows add whole vectors
  for (int64_t plane = begin; plane < end; ++plane) {
    T* map = static_cast<T*>(p.map) + plane * plane_size;
    float* sum = sums.data();
    std::fill(sums.begin(), sums.end(), 0.0f);
    const int64_t image = plane / per_image, channel = plane % per_image;
    for (int64_t l = image * p.landmarks; l < (image + 1) * p.landmarks; ++l) {
      T* patch = static_cast<T*>(p.patches) + (l * per_image + channel) * patch_size;
      const Overlap x(p.locations[2 * l], size, p.width), y(p.locations[2 * l + 1], size, p.height);
      const bool inside = x.end - x.begin == size && y.end - y.begin == size;
      if (!p.backward && !inside) std::fill_n(patch, patch_size, T{});
      for (int64_t u = y.begin; u < y.end; ++u) {
        T* small = patch + (u * size + x.begin) * depth;
        const int64_t at = ((y.origin + u) * p.width + x.origin + x.begin) * depth;
        for_each_vector((x.end - x.begin) * depth, [=](int64_t i, auto lanes) {
          if (p.backward) {
            store(sum + at + i, load(sum + at + i) + load(small + i, lanes));
          } else if (inside && small + i + kLanes <= patch + patch_size) {
            store(small + i, load(map + at + i, lanes));  // the next row overwrites the excess
          } else {
            store(small + i, load(map + at + i, lanes), lanes);
          }
        });
      }
    }
    for_each_vector(p.backward ? plane_size : 0,
                    [=](int64_t i, auto lanes) { store(map + i, load(sum + i, lanes), lanes); });
  }
}

}  // namespace

template <Isa>
void Crop::run() const {
  if (shape.channels == 0) return;
  const int64_t depth = shape.channels_last ? shape.channels : 1;
  const int64_t cost = depth * (backward ? shape.positions : landmarks * size * size);
  with_dtype(shape.dtype, [&]<class T>(T) {
    parallel_for(shape.rows * (shape.channels / depth), cost,
                 [&](int64_t begin, int64_t end) { crop_planes<T>(*this, depth, begin, end); });
  });
}

template void Crop::run<kIsa>() const;

}  // namespace cdk
