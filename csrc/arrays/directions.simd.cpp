// Assigns rows to the cells of the approximate search, by their 16-bit products with each
// direction.
#include "arrays/packing.h"

namespace cdk {
namespace {

// One row's n largest products so far, in falling order. Ties go to the first direction.
struct Best {
  float* products;
  int32_t* directions;
  int64_t n;

  CDK_INLINE void offer(Vec candidates, int64_t first) const {
    for_each_bit(at_most(broadcast(products[n - 1]), candidates), [&](int lane) {
      const float product = candidates[lane];
      if (product <= products[n - 1]) return;
      int64_t to = n - 1;
      for (; to > 0 && products[to - 1] < product; --to) {
        products[to] = products[to - 1];
        directions[to] = directions[to - 1];
      }
      products[to] = product;
      directions[to] = first + lane;
    });
  }
};

}  // namespace

template <Isa>
void NearestDirections::run() const {
  const std::vector<float> origin(rows.width);
  const IntegerScreen screen(centre, rows.width), unit_screen(origin.data(), rows.width);
  Packed panels(unit_screen, directions.count);
  for (int64_t j = 0; j < panels.places(directions.count); ++j) {
    panels.put(j, j < directions.count ? directions.row(j) : nullptr);
  }
  parallel_for(ceil_div(count, kBlock), kBlock * directions.count, [&](int64_t begin, int64_t end) {
    Packed block(screen, kBlock);
    RowReader read(rows);
    for (int64_t first = begin * kBlock; first < std::min(end * kBlock, count); first += kBlock) {
      const int64_t size = std::min(kBlock, count - first);
      std::vector<float> products(size * n, -kInfinity);
      std::vector<Vec> lows(size, broadcast(kInfinity));
      std::fill_n(nearest + first * n, size * n, 0);
      for (int64_t i = 0; i < round_up(size, kTileRows); ++i) {
        block.put(i, i < size ? read(members[first + i]) : nullptr, false);
      }
      for (int64_t j = 0; j < directions.count; j += kTileColumns) {
        for (int64_t strip = 0; strip < size; strip += kTileRows) {
          IntVec dots[kTileRows][kTileVectors];
          block.multiply({}, strip, panels, j, dots);
          for (int64_t i = strip; i < std::min(strip + kTileRows, size); ++i) {
            const Best best{&products[i * n], nearest + (first + i) * n, n};
            for (int v = 0; v < kTileVectors; ++v) {
              const Vec product = __builtin_convertvector(dots[i - strip][v], Vec) *
                                  load(&panels.steps[j + v * kLanes]);
              best.offer(product, j + v * kLanes);
              lows[i] = minimum(product, lows[i]);
            }
          }
        }
      }
      for (int64_t i = 0; i < size; ++i) lowest[first + i] = -max_lanes(-lows[i]) * block.steps[i];
    }
  });
}

template void NearestDirections::run<kIsa>() const;

}  // namespace cdk
