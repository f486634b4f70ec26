#pragma once

#include "common/runtime.h"

namespace cdk {

// Square patches around (x, y) cells of a map, with zeros outside it. Backward goes from the
// patches to the map, and adds overlapping ones in the order of the landmarks.
struct Crop {
  MapShape shape;  // of the map; the patches, [rows * landmarks, C, size, size], have its layout
  int64_t height, width, landmarks, size;
  const int64_t* locations;  // [rows, landmarks, 2]
  void *map, *patches;
  bool backward;

  template <Isa>
  void run() const;
};

}  // namespace cdk
