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

// A patch's row within the map. The offsets are from a plane, and from its first landmark's patch.
struct Run {
  int64_t in_plane, in_patches, length;
  bool may_overrun;  // its last vector may be stored whole, since later rows overwrite the excess
};

// What all planes of one image share.
struct ImagePlan {
  ImagePlan(const Crop& p, int64_t depth, int64_t image) {
    const int64_t size = p.size, patch_size = size * size * depth;
    for (int64_t l = 0; l < p.landmarks; ++l) {
      const int64_t* location = p.locations + 2 * (image * p.landmarks + l);
      const Overlap x(location[0], size, p.width), y(location[1], size, p.height);
      const int64_t patch = l * p.shape.channels * size * size, length = (x.end - x.begin) * depth;
      const bool inside = x.end - x.begin == size && y.end - y.begin == size;
      if (!inside) cut_patches.push_back(patch);
      for (int64_t u = y.begin; u < y.end && length > 0; ++u) {
        const int64_t in_patch = (u * size + x.begin) * depth;
        runs.push_back({((y.origin + u) * p.width + x.origin + x.begin) * depth, patch + in_patch,
                        length, inside && in_patch + round_up(length, kLanes) <= patch_size});
      }
    }
  }

  std::vector<Run> runs;
  std::vector<int64_t> cut_patches;  // those that reach outside the map
};

template <class T>
CDK_FLATTEN void cut(const ImagePlan& plan, const T* plane, int64_t plane_size, T* patches,
                     int64_t patch_size) {
  for (const int64_t patch : plan.cut_patches) std::fill_n(patches + patch, patch_size, T{});
  for (const Run run : plan.runs) {
    const T* from = plane + run.in_plane;
    T* to = patches + run.in_patches;
    // Rows are too short and scattered for the hardware prefetcher, but lie alike in later planes.
    __builtin_prefetch(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(from) +
                                                     2 * plane_size * sizeof(T)));
    for_each_vector(run.length, [=](int64_t i, auto lanes) {
      const Vec values = load(from + i, lanes);
      run.may_overrun ? store(to + i, values) : store(to + i, values, lanes);
    });
  }
}

// `sums` has a plane of zeros and one more vector, and is left so.
template <class T>
CDK_FLATTEN void add_back(const ImagePlan& plan, const T* patches, float* sums, T* plane,
                          int64_t plane_size, bool stream) {
  for (const Run run : plan.runs) {
    float* sum = sums + run.in_plane;
    for_each_vector(run.length, [=](int64_t i, auto lanes) {
      store(sum + i, load(sum + i) + load(patches + run.in_patches + i, lanes));
    });
  }
  for_each_vector(plane_size, [=](int64_t i, auto lanes) {
    write(plane + i, load(sums + i), lanes, stream);
    store(sums + i, Vec{});
  });
}

template <class T>
void crop_planes(const Crop& p, int64_t depth, int64_t begin, int64_t end) {
  const int64_t per_image = p.shape.channels / depth;
  const int64_t plane_size = p.shape.positions * depth, patch_size = p.size * p.size * depth;
  const bool stream = should_stream(p.map, p.shape.bytes(), plane_size);
  std::vector<float> sums(p.backward ? plane_size + kLanes : 0);
  for (int64_t image = begin / per_image; image * per_image < end; ++image) {
    const ImagePlan plan(p, depth, image);
    const int64_t first = image * per_image;
    for (int64_t index = std::max(begin, first); index < std::min(end, first + per_image);
         ++index) {
      T* plane = static_cast<T*>(p.map) + index * plane_size;
      T* patches = static_cast<T*>(p.patches) + (first * p.landmarks + index - first) * patch_size;
      p.backward ? add_back(plan, patches, sums.data(), plane, plane_size, stream)
                 : cut(plan, plane, plane_size, patches, patch_size);
    }
  }
  finish_streaming();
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
