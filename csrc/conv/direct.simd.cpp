// A convolution as a product: [pixels, taps x inputs] times [taps x inputs, outputs]. For a
// pointwise one the left side is the map itself. Otherwise a few of its rows at a time are gathered
// in cache.
#include <optional>

#include "conv/block.h"
#include "conv/moments.h"
#include "conv/patches.h"
#include "conv/sparse_images.h"

namespace cdk {
namespace {

// So many pixels meet each part of the filters in cache. Skipping zeros leaves fewer sums for each
// load of the filters, so it takes more, if their patches fit the second-level cache.
int64_t block_pixels(bool is_sparse, int64_t depth) {
  return (is_sparse && depth <= 1024 ? 16 : 8) * kTileRows;
}

// Divides a product among the threads, by rows and by columns, so that the slowest reads and sums
// least.
class Grid {
 public:
  Grid(int64_t rows, int64_t columns, int64_t depth)
      : rows_(rows), columns_(columns), jobs_(threads_for(rows * columns * depth)) {
    const auto cost = [&](int64_t across) {
      const int64_t height = ceil_div(ceil_div(rows, kTileRows), jobs_ / across) * kTileRows;
      const int64_t width =
          std::min(columns, ceil_div(ceil_div(columns, kTileColumns), across) * kTileColumns);
      return height * width + 16 * (height + width);
    };
    for (int64_t across = 2; across <= jobs_; ++across) {
      if (jobs_ % across == 0 && cost(across) < cost(across_)) across_ = across;
    }
  }

  int64_t jobs() const { return jobs_; }

  // Calls f(pixels, columns) for each of a job's blocks, which have fewer than 2 `size` pixels.
  template <class F>
  void for_each_block(int64_t job, int64_t size, const F& f) const {
    const Range rows = share(job / across_, jobs_ / across_, rows_, kTileRows);
    const Range columns = share(job % across_, across_, columns_, kTileColumns);
    const int64_t blocks = columns.count ? std::max<int64_t>(rows.count / size, rows.count > 0) : 0;
    for (int64_t block = 0; block < blocks; ++block) {
      const Range own = share(block, blocks, rows.count, kTileRows);
      f(Range{rows.first + own.first, own.count}, columns);
    }
  }

 private:
  int64_t rows_, columns_, jobs_, across_ = 1;
};

}  // namespace

template <Isa>
void Packing::run() const {
  parallel_for(ceil_div(columns, kStrip), depth * kStrip, [&](int64_t begin, int64_t end) {
    pack_strips(*this, {begin, end - begin}, out + begin * depth * kStrip);
  });
}

template <>
template <Isa>
void Convolution<Algorithm::direct>::run() const {
  const Geometry& g = geometry;
  const int64_t depth = depth_of(g), outputs = g.out.channels;
  const float* const input = static_cast<const float*>(x);
  float* const map = static_cast<float*>(out);
  const Grid grid(g.out.pixels(), outputs, depth);
  const SparseImages images(g, input);
  const int64_t size = g.late_runs ? g.out.pixels() : block_pixels(images.any(), depth);
  const bool reads_filters_once =
      g.is_packed && g.out.pixels() < 2 * size && can_spare_last_cache();
  std::vector<Moments> gathered(grid.jobs(), Moments(moments ? outputs : 0));
  for_each_job(grid.jobs(), [&](int64_t job) {
    const int64_t stride = is_pointwise(g) ? depth : padded(depth);
    const Floats patches(is_pointwise(g) ? 0 : 2 * size * stride);
    std::optional<SparseScratch> sparse;
    if (images.any()) sparse.emplace(2 * size, depth, outputs);
    const int64_t widest = std::min(round_up(outputs, kStrip), kWidestPanel);
    const Floats strips(g.late_runs ? widest * depth : 0);
    const Packing late{
        static_cast<const float*>(filters), depth, outputs, true, strips.data(), g.late_runs};
    const auto convolve = [&](Range pixels, Range columns, bool is_sparse) {
      if (!is_pointwise(g)) gather(g, input, pixels, {0, depth}, patches.data(), stride);
      const Block block{is_pointwise(g) ? input + pixels.first * depth : patches.data(),
                        stride,
                        pixels.count,
                        static_cast<const float*>(filters),
                        depth,
                        columns,
                        map + pixels.first * outputs,
                        outputs,
                        starting_at(epilogue, pixels.first * outputs),
                        reads_filters_once,
                        g.late_runs ? &late : nullptr};
      block.run(is_sparse ? &*sparse : nullptr, [&](Range panel) {
        if (moments) gathered[job].add(map, pixels, panel);
      });
    };
    grid.for_each_block(job, size, [&](Range block, Range columns) {
      images.for_each_run(block,
                          [&](Range run, bool is_sparse) { convolve(run, columns, is_sparse); });
    });
  });
  if (moments) Moments::finish(gathered, moments);
}

// Patches overlap, so unless the convolution is pointwise, a thread takes whole images.
template <>
template <Isa>
void InputGradient<Algorithm::direct>::run() const {
  const Geometry& g = geometry;
  if (is_pointwise(g)) {
    Geometry backward = g;
    std::swap(backward.in, backward.out);
    return Convolution<Algorithm::direct>{backward, upstream, filters, {}, out, nullptr}
        .run<kIsa>();
  }
  const int64_t depth = depth_of(g), stride = padded(depth), outputs = g.out.channels;
  const int64_t area = g.out.height * g.out.width, size = g.in.height * g.in.width * g.in.channels;
  float* const map = static_cast<float*>(out);
  parallel_for(g.in.rows, area * depth, [&](int64_t begin, int64_t end) {
    const int64_t most = block_pixels(false, outputs);
    const Floats patches(most * stride);
    for (int64_t first = begin * area, cleared = begin; first < end * area; first += most) {
      const Range pixels{first, std::min(most, end * area - first)};
      for (; cleared * area < pixels.last(); ++cleared)
        std::fill_n(map + cleared * size, size, 0.0f);
      const Block block{static_cast<const float*>(upstream) + first * outputs,
                        outputs,
                        pixels.count,
                        static_cast<const float*>(filters),
                        outputs,
                        {0, depth},
                        patches.data(),
                        stride};
      block.run(nullptr, [](Range) {});
      scatter(g, patches.data(), stride, pixels, map);
    }
  });
}

template void Packing::run<kIsa>() const;
template void Convolution<Algorithm::direct>::run<kIsa>() const;
template void InputGradient<Algorithm::direct>::run<kIsa>() const;

}  // namespace cdk
