// Walks a feature map in either layout, so that batch norm's arithmetic is written once.
//
// A kernel passes `bind(channel)`, where `channel(table)` gives the current channels' entries of a
// per-channel table as a vector. `bind` returns `element(offset, lanes)`, which handles one vector
// of the map. The entries therefore load once per run of vectors.
#pragma once

#include <vector>

#include "common/simd.h"

namespace cdk {
inline namespace CDK_ISA {

// Channels [first, last) of `count` images (Planes) or pixels (Pixels), from element `offset`.
struct Tile {
  int64_t part, slice, offset, count, first, last;
};

struct VecPair {
  Vec a, b;
};

// Contiguous maps: a vector runs along one channel's plane.
struct Planes {
  MapShape shape;

  int64_t values_per_channel(const Tile& tile) const { return tile.count * shape.positions; }

  template <class Bind>
  CDK_FLATTEN void map(const Tile& tile, const Bind& bind) const {
    const int64_t positions = shape.positions;
    for (int64_t row = tile.count - 1; row >= 0; --row) {  // most recently read first
      for (int64_t c = tile.first; c < tile.last; ++c) {
        const auto element = bind([=](const float* table) { return broadcast(table[c]); });
        const int64_t plane = tile.offset + row * shape.row_size() + c * positions;
        for_each_vector(positions, [&](int64_t i, auto lanes) { element(plane + i, lanes); });
      }
    }
  }

  // Adds the two halves of each element's result to a[channel] and b[channel].
  template <class Bind>
  CDK_FLATTEN void reduce(const Tile& tile, const Bind& bind, double* a, double* b) const {
    constexpr int64_t kRun = 64 * kLanes;  // bounds the length of the float32 sums
    const int64_t positions = shape.positions, stride = shape.row_size();
    for_each_block<4>(tile.count, [&](int64_t row, auto block) {
      for (int64_t c = tile.first; c < tile.last; ++c) {
        const auto element = bind([=](const float* table) { return broadcast(table[c]); });
        for (int64_t start = 0; start < positions; start += kRun) {
          const int64_t run = tile.offset + row * stride + c * positions + start;
          VecPair sum{};
          for_each_vector(std::min(kRun, positions - start), [&](int64_t i, auto lanes) {
            VecPair rows{};
            for (int r = 0; r < block; ++r) {
              const VecPair terms = element(run + r * stride + i, lanes);
              rows = {rows.a + terms.a, rows.b + terms.b};
            }
            sum = {sum.a + pad(rows.a, lanes, 0), sum.b + pad(rows.b, lanes, 0)};
          });
          a[c] += sum_lanes(sum.a);
          b[c] += sum_lanes(sum.b);
        }
      }
    });
  }

  int64_t slices(int64_t) const { return 1; }

  // One thread takes a few channels of one part through all three steps, so the second pass finds
  // them in cache. There are enough channels to make runs that the prefetcher follows.
  template <class Gather, class Finish, class Apply>
  void two_passes(int64_t parts, const Gather& gather, const Finish& finish,
                  const Apply& apply) const {
    const int64_t rows = shape.rows / parts;
    const int64_t width = std::min(ceil_div(2048, shape.positions), ceil_div(shape.channels, 4));
    const int64_t tiles = ceil_div(shape.channels, width);
    parallel_for(parts * tiles, 2 * rows * width * shape.positions,
                 [&](int64_t begin, int64_t end) {
                   for (int64_t i = begin; i < end; ++i) {
                     const int64_t part = i / tiles, first = i % tiles * width;
                     const int64_t last = std::min(first + width, shape.channels);
                     const Tile tile{part, 0, part * rows * shape.row_size(), rows, first, last};
                     gather(tile);
                     finish(part, first, last);
                     apply(tile);
                   }
                   finish_streaming();
                 });
  }
};

// Calls f(first, gap, size) for the pixels first, first + gap, ..., which share one load of the
// channel tables. They lie far apart, so that the prefetcher sees a few plain forward streams.
template <int kStreams, class F>
CDK_INLINE void for_each_stripe(int64_t count, const F& f) {
  const int64_t gap = count / kStreams;
  for (int64_t i = 0; i < gap; ++i) f(i, gap, std::integral_constant<int, kStreams>{});
  for (int64_t i = kStreams * gap; i < count; ++i) f(i, 0, std::integral_constant<int, 1>{});
}

// Channels-last maps: a vector runs across the channels of one pixel.
struct Pixels {
  MapShape shape;
  bool is_per_image;

  int64_t values_per_channel(const Tile& tile) const { return tile.count; }

  template <class Bind>
  CDK_FLATTEN void map(const Tile& tile, const Bind& bind) const {
    const int64_t channels = shape.channels, span = round_up(ceil_div(65536, channels), 4);
    for (int64_t start = (tile.count - 1) / span * span; start >= 0; start -= span) {
      for_each_stripe<kLanes == 16 ? 2 : 1>(  // Note [Streaming stores]
          std::min(span, tile.count - start), [&](int64_t pixel, int64_t gap, auto block) {
            const int64_t offset = tile.offset + (start + pixel) * channels;
            for_each_vector(channels, [&](int64_t c, auto lanes) {
              const auto element = bind([=](const float* table) { return load(table + c, lanes); });
              for (int r = 0; r < block; ++r) element(offset + r * gap * channels + c, lanes);
            });
          });
    }
  }

  template <class Bind>
  CDK_FLATTEN void reduce(const Tile& tile, const Bind& bind, double* a, double* b) const {
    // Bounds the length of the float32 sums. One image has few of them to even out their errors.
    const int64_t run = is_per_image ? 32 : 256;
    const int64_t channels = shape.channels, padded = round_up(channels, kLanes);
    std::vector<VecPair> storage(padded / kLanes);
    VecPair* const sums = storage.data();
    for (int64_t start = 0; start < tile.count; start += run) {
      for_each_stripe<2>(
          std::min(run, tile.count - start), [&](int64_t pixel, int64_t gap, auto block) {
            const int64_t offset = tile.offset + (start + pixel) * channels;
            for_each_vector(channels, [&](int64_t c, auto lanes) {
              const auto element = bind([=](const float* table) { return load(table + c, lanes); });
              VecPair sum = sums[c / kLanes];
              for (int r = 0; r < block; ++r) {
                const VecPair terms = element(offset + r * gap * channels + c, lanes);
                sum = {sum.a + terms.a, sum.b + terms.b};
              }
              sums[c / kLanes] = sum;
            });
          });
      for_each_vector(channels, [&](int64_t c, auto lanes) {
        const VecPair sum = std::exchange(sums[c / kLanes], VecPair{});
        for (int i = 0; i < lanes; ++i) a[c + i] += sum.a[i];
        for (int i = 0; i < lanes; ++i) b[c + i] += sum.b[i];
      });
    }
  }

  bool threads_take_whole_parts() const { return is_per_image && shape.rows >= 4 * thread_count(); }

  int64_t slices(int64_t parts) const {
    if (threads_take_whole_parts()) return 1;
    const int64_t pixels = shape.rows / parts * shape.positions;
    return std::clamp<int64_t>(pixels * shape.channels / 32768, 1,
                               std::min(thread_count(), pixels));
  }

  // The threads take whole images, or share one part at a time. Either way, each returns to what it
  // has just read.
  template <class Gather, class Finish, class Apply>
  void two_passes(int64_t parts, const Gather& gather, const Finish& finish,
                  const Apply& apply) const {
    const int64_t pixels = shape.rows / parts * shape.positions, count = slices(parts);
    if (threads_take_whole_parts()) {
      return parallel_for(parts, 2 * pixels * shape.channels, [&](int64_t begin, int64_t end) {
        for (int64_t part = begin; part < end; ++part) {
          const Tile tile{part, 0, part * pixels * shape.channels, pixels, 0, shape.channels};
          gather(tile);
          finish(part, 0, shape.channels);
          apply(tile);
        }
        finish_streaming();
      });
    }
    const auto over_slices = [&](int64_t part, const auto& step) {
      parallel_for(count, pixels * shape.channels, [&](int64_t begin, int64_t end) {
        for (int64_t i = begin; i < end; ++i) {
          const int64_t first = pixels * i / count, last = pixels * (i + 1) / count;
          const int64_t offset = (part * pixels + first) * shape.channels;
          step(Tile{part, i, offset, last - first, 0, shape.channels});
        }
        finish_streaming();
      });
    };
    for (int64_t part = 0; part < parts; ++part) {
      over_slices(part, gather);
      finish(part, 0, shape.channels);
      over_slices(part, apply);
    }
  }
};

}  // namespace CDK_ISA
}  // namespace cdk
