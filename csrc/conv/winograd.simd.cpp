// See Note [Winograd]. Channels go in bands of up to 64. A transform costs little beside one band's
// products, so each job repeats the transforms that it needs, and nothing transformed reaches
// memory.
#include <numeric>

#include "conv/epilogue.h"
#include "conv/transforms.h"

namespace cdk {
namespace {

using namespace winograd;

constexpr int kBand = 64, kPoints = 36;
constexpr int64_t kTilesPerBlock = 24;  // their transforms stay in the second-level cache
constexpr int64_t kTilesPerJob = 192;   // they share one transform of the filters
constexpr int64_t kTilesPerSum = 48;    // the depth of one product for the filters' gradient

template <class T>
alignas(64) constexpr T kZeros[kBand] = {};

// The channels of one side of a convolution. No band reaches from one group into the next.
struct Channels {
  int64_t groups, each;

  int64_t total() const { return groups * each; }
  int64_t bands_in_group() const { return ceil_div(each, kBand); }
  int64_t bands() const { return groups * bands_in_group(); }

  Range band(int64_t group, int64_t index) const {
    const Range own = share(index, bands_in_group(), each, kLine);
    return {group * each + own.first, own.count};
  }

  Range band(int64_t index) const {
    return band(index / bands_in_group(), index % bands_in_group());
  }
};

Channels inputs_of(const Geometry& g) { return {g.groups, g.in.channels / g.groups}; }
Channels outputs_of(const Geometry& g) { return {g.groups, g.out.channels / g.groups}; }

// out = epilogue(conv(x)). If `adjoint`, the filters are those of the convolution from `outputs` to
// `inputs`, and are turned by half a circle, which gives the gradient of its input.
struct Task {
  Planes planes;
  Channels inputs, outputs;
  const void *x, *weight;
  bool taps_last, adjoint;
  Epilogue epilogue;
  void* out;
};

using WeightGradient = FilterGradient<Algorithm::winograd>;

// For each of the 36 points, a [rows, kBand] matrix. A spare line keeps the points in different
// cache sets.
class Transformed {
 public:
  explicit Transformed(int64_t rows) : stride_(rows * kBand + 16), words_(kPoints * stride_) {}

  float* at(int point, int64_t row = 0, int64_t channel = 0) const {
    return reinterpret_cast<float*>(words_.data()) + point * stride_ + row * kBand + channel;
  }

  // The next point's matrix, to be requested during a product for this many tiles.
  Upcoming after(int point, int64_t tiles) const {
    return {at((point + 1) % kPoints), stride_,
            turns_in_panel(tiles, kBand) * kBand / kTileColumns};
  }

 private:
  const int64_t stride_;
  Words words_;
};

// The transforms may outgrow the second-level cache, so each point's product requests the next
// one's.
class NextPoint : public NoExtras {
 public:
  NextPoint(const Transformed& left, const Transformed& right, const Transformed& sums, int point,
            int64_t tiles)
      : left_(left.after(point, tiles)),
        right_(right.after(point, tiles)),
        gap_(sums.at(1) - sums.at(0)) {}

  CDK_INLINE void before(const Product& p, const auto& sums) const {
    sums.request_beside(p.out + gap_, p.out_stride);
  }

  CDK_INLINE void with_terms(const Product&) { left_.advance(), right_.advance(); }

 private:
  Upcoming left_, right_;
  int64_t gap_;
};

int64_t tile_count(const Planes& p) {
  return p.rows * ceil_div(p.height, 4) * ceil_div(p.width, 4);
}

// A band of the pixels that a block will write, and of their residual, to be requested during its
// products. It takes each row of tiles that begins in the block.
template <class T>
class NextOutputs {
 public:
  NextOutputs(const Task& p, Range band, Range tiles) : p_(p), band_(band) {
    const int64_t across = ceil_div(p.planes.width, 4), down = ceil_div(p.planes.height, 4);
    const auto first_pixel = [&](int64_t tile) {
      const int64_t row = ceil_div(tile, across);
      return (row / down * p.planes.height + row % down * 4) * p.planes.width;
    };
    next_ = first_pixel(tiles.first), last_ = first_pixel(tiles.last());
    const int64_t turns =
        kPoints * ceil_div(tiles.count, kTileRows) * ceil_div(band.count, kTileColumns);
    each_ = turns ? ceil_div(last_ - next_, turns) : 0;
  }

  CDK_INLINE void advance() {
    const T* const residual = static_cast<const T*>(p_.epilogue.residual);
    for (int64_t n = each_; n > 0 && next_ < last_; --n, ++next_) {
      const int64_t first = next_ * p_.outputs.total() + band_.first;
      for (int64_t at = first; at < first + band_.count; at += 64 / sizeof(T)) {
        request(static_cast<const T*>(p_.out) + at);
        if (residual) request(residual + at);
      }
    }
  }

 private:
  const Task& p_;
  const Range band_;
  int64_t next_, last_, each_;
};

template <class T>
struct NextPointAndOutputs : NextPoint {
  CDK_INLINE void before(const Product& p, const auto& sums) const {
    NextPoint::before(p, sums);
    outputs.advance();
  }

  NextOutputs<T>& outputs;
};

// The pixels of a tile (4) or its patch (6), row by row. Those outside the image are -1.
template <int kSide>
std::array<int64_t, kSide * kSide> pixels_of(const Planes& p, int64_t tile) {
  const int64_t across = ceil_div(p.width, 4), down = ceil_div(p.height, 4);
  const int64_t image = tile / (across * down), margin = (kSide - 4) / 2;
  const int64_t top = tile / across % down * 4 - margin, left = tile % across * 4 - margin;
  std::array<int64_t, kSide * kSide> pixels;
  for (int cell = 0; cell < kSide * kSide; ++cell) {
    const int64_t y = top + cell / kSide, x = left + cell % kSide;
    const bool is_inside = 0 <= y && y < p.height && 0 <= x && x < p.width;
    pixels[cell] = is_inside ? (image * p.height + y) * p.width + x : -1;
  }
  return pixels;
}

// Transforms a band of a map's `channels`, one tile to each row of `out`.
template <class T, int kSide, auto& transform>
CDK_LOOP void read_tiles(const Planes& planes, const void* map, int64_t channels, Range band,
                         Range tiles, const auto& out) {
  const T* const first = static_cast<const T*>(map) + band.first;
  const auto cells_of = [&](int64_t t) {
    std::array<const T*, kSide * kSide> cells;
    std::ranges::transform(
        pixels_of<kSide>(planes, tiles.first + t), cells.begin(),
        [&](int64_t pixel) { return pixel < 0 ? kZeros<T> : first + pixel * channels; });
    return cells;
  };
  auto upcoming = cells_of(0);
  for (int64_t t = 0; t < tiles.count; ++t) {
    const auto cells = std::exchange(upcoming, cells_of(std::min(t + 1, tiles.count - 1)));
    for (const T* cell : upcoming) {  // these runs are too short for the hardware prefetcher
      for (int64_t c = 0; c < band.count; c += 64 / sizeof(T)) __builtin_prefetch(cell + c, 0, 2);
    }
    for_each_vector(band.count, [&](int64_t c, auto lanes) {
      transform_square(
          transform, [&](int cell) { return load(cells[cell] + c, lanes); },
          [&](int point, Vec value) { store(out.at(point, t, c), value); });
    });
  }
}

// Stored filters from one vector of channels to another: kLanes rows, each of kLanes filters.
template <class T>
class FilterSquare {
 public:
  // The weight has `rows` and `columns` left from `first` on. Any others read as zeros.
  FilterSquare(const T* first, int64_t width, bool taps_last, int64_t rows, int64_t columns)
      : first(first), width(width) {
    if (rows >= kLanes && columns >= kLanes) return;
    rows = std::min<int64_t>(rows, kLanes), columns = std::min<int64_t>(columns, kLanes);
    std::ranges::fill(padded_, T{});
    for (int64_t line = 0; line < 9 * rows; ++line) {
      const int64_t row = 9 * (line / 9), k = line % 9;
      std::copy_n(first + row * width + k * (taps_last ? columns : width), columns,
                  padded_ + row * kLanes + k * (taps_last ? columns : kLanes));
    }
    this->first = padded_, this->width = kLanes;
  }

  const T* first;
  int64_t width;  // the filters in a stored row

 private:
  T padded_[kLanes * 9 * kLanes];
};

// Transforms the filters between two bands, one input channel to each row of `out`.
template <class T>
CDK_LOOP void read_filters(const Task& p, Range from, Range to, const Transformed& out) {
  const T* const weight = static_cast<const T*>(p.weight);
  for (int64_t o = 0; o < to.count; o += kLanes) {
    for (int64_t i = 0; i < from.count; i += kLanes) {
      Square taps[9];  // [tap][input], with the outputs along each vector
      const Range inputs{from.first + i, from.count - i}, outputs{to.first + o, to.count - o};
      // The stored filters are [row][column], and a column counts within its group.
      const Range row = p.adjoint ? inputs : outputs, column = p.adjoint ? outputs : inputs;
      const int64_t width = p.adjoint ? p.outputs.each : p.inputs.each;
      const FilterSquare<T> square(
          weight + row.first * 9 * width + column.first % width * (p.taps_last ? 9 : 1), width,
          p.taps_last, row.count, column.count);
      const T* const first = square.first;
      const int64_t stride = 9 * square.width;
      for (int k = 0; k < 9; ++k) {
        const Square rows = load_square(first + k * (p.taps_last ? kLanes : stride / 9), stride);
        for (int lane = 0; lane < kLanes; ++lane) {  // the next square, since rows are far apart
          __builtin_prefetch(
              first + lane * stride + (p.taps_last ? (9 + k) * kLanes : k * stride / 9 + kLanes), 0,
              2);
        }
        if (!p.taps_last) {
          taps[p.adjoint ? 8 - k : k] = p.adjoint ? rows : transposed(rows);
          continue;
        }
        const Square columns = transposed(rows);
        for (int lane = 0; lane < kLanes; ++lane) {
          const int place = k * kLanes + lane;
          taps[p.adjoint ? 8 - place % 9 : place % 9][place / 9] = columns[lane];
        }
      }
      for (int tap = 0; p.taps_last && p.adjoint && tap < 9; ++tap)
        taps[tap] = transposed(taps[tap]);
      for (int lane = 0; lane < kLanes; ++lane) {
        transform_square(
            from_filter, [&](int tap) { return taps[tap][lane]; },
            [&](int point, Vec value) { store(out.at(point, i + lane, o), value); });
      }
    }
  }
}

template <class T>
CDK_LOOP void write_tiles(const Task& p, Range band, Range tiles, const Transformed& sums,
                          int64_t first_row) {
  const Epilogue& e = p.epilogue;
  const T* const residual = static_cast<const T*>(e.residual);
  T* const out = static_cast<T*>(p.out);
  const Clamp clamp(e.activation);
  const int64_t pitch = p.outputs.total();
  for (int64_t t = 0; t < tiles.count; ++t) {
    const auto pixels = pixels_of<4>(p.planes, tiles.first + t);
    for_each_vector(band.count, [&](int64_t c, auto lanes) {
      const int64_t channel = band.first + c;
      const Vec scale = e.scale ? load(e.scale + channel, lanes) : broadcast(1);
      const Vec shift = e.shift ? load(e.shift + channel, lanes) : Vec{};
      const Vec slope = e.slopes ? load(e.slopes + channel, lanes) : Vec{};
      Vec values[16];
      transform_square(
          to_tile, [&](int point) { return load(sums.at(point, first_row + t, c)); },
          [&](int cell, Vec value) { values[cell] = value * scale + shift; });
      for (int cell = 0; cell < 16; ++cell) {
        if (pixels[cell] < 0) continue;
        const int64_t place = pixels[cell] * pitch + channel;
        const Vec y = residual ? values[cell] + load(residual + place, lanes) : values[cell];
        store(out + place, is_clamp(e.activation) ? clamp(y) : activated(e.activation, y, slope),
              lanes);
      }
    });
  }
}

// One thread's share of a convolution.
template <class T>
class Convolver {
 public:
  Convolver(const Task& p, int64_t tiles_per_job)
      : p_(p),
        is_one_band_(p.inputs.each <= kBand),
        sums_(is_one_band_ ? kTilesPerBlock : tiles_per_job) {}

  void run(Range outputs, Range job) {
    const int64_t bands = p_.inputs.bands_in_group(), group = outputs.first / p_.outputs.each;
    for (int64_t band = 0; band < bands; ++band) {
      const Range inputs = p_.inputs.band(group, band);
      if (!is_one_band_ || outputs.first != held_outputs_)
        read_filters<T>(p_, inputs, outputs, filters_);
      held_outputs_ = outputs.first;
      for (int64_t done = 0; done < job.count; done += kTilesPerBlock) {
        const Range tiles{job.first + done, std::min(kTilesPerBlock, job.count - done)};
        const int64_t row = is_one_band_ ? 0 : done;
        read_tiles<T, 6, from_patch>(p_.planes, p_.x, p_.inputs.total(), inputs, tiles, patches_);
        const bool is_last = band == bands - 1;
        NextOutputs<T> upcoming(p_, outputs, is_last ? tiles : Range{});
        for (int point = 0; point < kPoints; ++point) {
          float* const sums = sums_.at(point, row);
          multiply(
              {tiles.count, outputs.count, inputs.count, patches_.at(point), kBand,
               filters_.at(point), kBand, sums, kBand, band ? sums : nullptr, kBand},
              NextPointAndOutputs<T>{{patches_, filters_, sums_, point, tiles.count}, upcoming});
        }
        if (is_last) write_tiles<T>(p_, outputs, tiles, sums_, row);
      }
    }
  }

 private:
  const Task& p_;
  const bool is_one_band_;  // then the filters are kept between jobs, and no sum has to wait
  const Transformed filters_{kBand}, patches_{kTilesPerBlock}, sums_;
  int64_t held_outputs_ = -1;
};

constexpr int kFewInputs = 32;  // their filters for one strip stay in the first-level cache

// All transforms of a few tiles, as [inputs / kFewInputs][6 rows][tiles][6 columns][kFewInputs].
struct FewPatches {
  float* at(int point, int64_t tile, int64_t channel) const {
    const int64_t line = (channel / kFewInputs * 6 + point / 6) * tiles + tile;
    return data + (line * 6 + point % 6) * kFewInputs + channel % kFewInputs;
  }

  float* data;
  int64_t tiles;
};

constexpr int kStripVectors = kStrip / kLanes;

// One row of the points, for the filters between a few inputs and one strip of outputs. It stays in
// the first-level cache while every tile meets it, or in registers if one pass takes all tiles.
class FilterRow {
 public:
  // `filters` is [input][tap][kStrip]. The next as many are requested while these are used.
  FilterRow(const float* filters, int64_t inputs, int64_t tiles, bool is_read_once)
      : filters_(filters),
        inputs_(inputs),
        is_read_once_(is_read_once),
        is_one_pass_(kLanes == 16 && (tiles == 2 || tiles == 4)) {
    const int64_t passes =
        tiles / 4 * 6 / columns_for(4) + tiles % 4 / 2 * 6 / columns_for(2) + tiles % 2;
    next_ = {filters + inputs * 9 * kStrip, inputs * 9 * kStrip,
             6 * inputs * (kStripVectors + passes)};
  }

  // Adds the products with every tile, one row of the points after another.
  template <int kRow = 0>
  void add_to(const Transformed& sums, const FewPatches& patches) {
    if (is_one_pass_) {
      const auto fresh = [this](int64_t i, Upcoming& next) {
        Points points;
        transform<kRow>(i, next, points);
        return points;
      };
      patches.tiles == 4 ? add_row<4>(kRow, patches, 0, sums, fresh)
                         : add_row<2>(kRow, patches, 0, sums, fresh);
    } else {
      keep_row<kRow>();
      add_kept_row(kRow, patches, sums);
    }
    if constexpr (kRow < 5) add_to<kRow + 1>(sums, patches);
  }

 private:
  using Points = std::array<Line<kStripVectors>, 6>;

  // The points that fill the registers with this many tiles.
  static constexpr int columns_for(int tiles) {
    return std::clamp(kTileRows * kTileVectors / (tiles * kStripVectors), 1, 6);
  }

  // Of one input's filters. The denominators are left to `add_row`.
  template <int kRow>
  CDK_INLINE void transform(int64_t input, Upcoming& next, Points& out) const {
    const float* const taps = filters_ + input * 9 * kStrip;
    for (int v = 0; v < kStripVectors; ++v) {
      next.advance(is_read_once_);
      const auto down = [&](int x) {
        const auto tap = [&](int y) { return load(taps + (3 * y + x) * kStrip + v * kLanes); };
        return at_points({tap(0), tap(1), tap(2)})[kRow];
      };
      const Line<6> row = at_points({down(0), down(1), down(2)});
      for (int column = 0; column < 6; ++column) out[column][v] = row[column];
    }
  }

  template <int kRow>
  CDK_LOOP void keep_row() {
    Upcoming next = next_;
    for (int64_t i = 0; i < inputs_; ++i) transform<kRow>(i, next, kept_[i]);
    next_ = next;
  }

  void add_kept_row(int row, const FewPatches& patches, const Transformed& sums) {
    const auto kept = [this](int64_t i, Upcoming&) -> const Points& { return kept_[i]; };
    int64_t tile = 0;
    for (; tile + 4 <= patches.tiles; tile += 4) add_row<4>(row, patches, tile, sums, kept);
    for (; tile + 2 <= patches.tiles; tile += 2) add_row<2>(row, patches, tile, sums, kept);
    if (tile < patches.tiles) add_row<1>(row, patches, tile, sums, kept);
  }

  template <int kTiles>
  CDK_LOOP void add_row(int row, const FewPatches& patches, int64_t tile, const Transformed& sums,
                        const auto& points_of) {
    Upcoming next = next_;
    for (int first = 0; first < 6; first += columns_for(kTiles)) {
      const float* const values = patches.at(6 * row, tile, 0) + first * kFewInputs;
      TileSums<columns_for(kTiles), kTiles * kStripVectors> products;
      for (int64_t i = 0; i < inputs_; ++i) {
        next.advance(is_read_once_);
        const Points& points = points_of(i, next);
        products.for_each([&](Vec& sum, int column, int place) {
          const float value = values[(place / kStripVectors * 6 + column) * kFewInputs + i];
          sum = plus_product(sum, broadcast(value), points[first + column][place % kStripVectors]);
        });
      }
      products.for_each([&](Vec sum, int column, int place) {
        float* const to = sums.at(6 * row + first + column, tile + place / kStripVectors,
                                  place % kStripVectors * kLanes);
        // Left to itself, GCC fuses this for some counts of tiles only, and equal images differ.
        store(to, plus_product(load(to), sum, broadcast(kOver[row] * kOver[first + column])));
      });
    }
    next_ = next;
  }

  const float* const filters_;
  const int64_t inputs_;
  const bool is_read_once_, is_one_pass_;
  Upcoming next_;
  Points kept_[kFewInputs];
};

// With few tiles, the filters' transforms are most of the work, and the patches' all fit in cache.
void convolve_packed(const Task& p) {
  const int64_t all = tile_count(p.planes), width = p.inputs.total(), outputs = p.outputs.total();
  const int64_t threads = threads_for(all * kPoints * width * outputs);
  // Threads share the outputs. Where the patches outweigh the filters, they also halve the tiles.
  const int64_t down = threads % 2 == 0 && all >= 8 && all * kPoints >= outputs * 9 ? 2 : 1;
  const int64_t across = std::min(threads / down, ceil_div(outputs, kStrip));
  const bool is_read_once = can_spare_last_cache();
  for_each_job(down * across, [&](int64_t job) {
    const Range own_tiles = share(job / across, down, all, 4);
    const int64_t tiles = own_tiles.count;
    const Floats memory(tiles * kPoints * round_up(width, kFewInputs));
    const auto patches_from = [&](int64_t input) {
      return FewPatches{memory.data() + input * kPoints * tiles, tiles};
    };
    for (int64_t i = 0; i < width; i += kBand) {
      read_tiles<float, 6, from_patch>(p.planes, p.x, width, part(i / kBand, kBand, width),
                                       own_tiles, patches_from(i));
    }
    const Transformed sums(tiles);
    const Range own = share(job % across, across, outputs, kStrip);
    for (int64_t o = own.first; o < own.last(); o += kStrip) {
      for (int point = 0; point < kPoints; ++point) {
        for (int64_t t = 0; t < tiles; ++t) std::fill_n(sums.at(point, t), kStrip, 0.0f);
      }
      const float* const strip = static_cast<const float*>(p.weight) + o * 9 * width;
      for (int64_t i = 0; i < width; i += kFewInputs) {
        const int64_t inputs = std::min<int64_t>(kFewInputs, width - i);
        FilterRow(strip + i * 9 * kStrip, inputs, tiles, is_read_once)
            .add_to(sums, patches_from(i));
      }
      write_tiles<float>(p, part(o / kStrip, kStrip, outputs), own_tiles, sums, 0);
    }
  });
}

// Writes the gradient of the filters between two bands, over some of the tiles.
class GradientSummer {
 public:
  explicit GradientSummer(const WeightGradient& p) : p_(p) {}

  template <class T>
  void run(Range inputs, Range outputs, Range job, float* out) const {
    const Planes& in = p_.geometry.in;
    for (int64_t done = 0; done < job.count; done += kTilesPerSum) {
      const Range tiles{job.first + done, std::min(kTilesPerSum, job.count - done)};
      read_tiles<T, 6, from_patch>(in, p_.x, in.channels, inputs, tiles, patches_);
      read_tiles<T, 4, from_tile>(in, p_.upstream, p_.geometry.out.channels, outputs, tiles,
                                  upstream_);
      for (int point = 0; point < kPoints; ++point) {
        float* const sums = sums_.at(point);
        multiply<Form::turned>(
            {outputs.count, inputs.count, tiles.count, upstream_.at(point), kBand,
             patches_.at(point), kBand, sums, kBand, done ? sums : nullptr, kBand},
            NextPoint(upstream_, patches_, sums_, point, tiles.count));
      }
    }
    write_filters(inputs, outputs, out);
  }

 private:
  CDK_LOOP void write_filters(Range inputs, Range outputs, float* out) const {
    const int64_t width = inputs_of(p_.geometry).each, first = inputs.first % width;
    for (int64_t o = 0; o < outputs.count; ++o) {
      float* const row = out + (outputs.first + o) * 9 * width;
      for_each_vector(inputs.count, [&](int64_t i, auto lanes) {
        float taps[9][kLanes];
        transform_square(
            to_filter, [&](int point) { return load(sums_.at(point, o, i)); },
            [&](int tap, Vec value) {
              store(p_.geometry.taps_last ? taps[tap] : row + tap * width + first + i, value,
                    lanes);
            });
        for (int lane = 0; p_.geometry.taps_last && lane < lanes; ++lane) {
          for (int tap = 0; tap < 9; ++tap) row[(first + i + lane) * 9 + tap] = taps[tap][lane];
        }
      });
    }
  }

  const WeightGradient& p_;
  const Transformed patches_{kTilesPerSum}, upstream_{kTilesPerSum}, sums_{kBand};
};

// The tiles of one job, if each of `bands` is cut into at least `parts` jobs and all threads get
// equally many.
int64_t even_share(int64_t tiles, int64_t bands, int64_t parts) {
  const int64_t threads = thread_count();
  parts = round_up(parts, threads / std::gcd(threads, bands));
  return std::max(round_up(ceil_div(tiles, parts), kTileRows), kTilesPerBlock);
}

constexpr int64_t kJobCost = kPoints * kBand * kBand;

void convolve(const Task& p, Dtype dtype) {
  const int64_t tiles = tile_count(p.planes), bands = p.outputs.bands();
  const int64_t size = even_share(tiles, bands, ceil_div(tiles, kTilesPerJob));
  parallel_for(bands * ceil_div(tiles, size), kJobCost, [&](int64_t begin, int64_t end) {
    with_dtype(dtype, [&]<class T>(T) {
      Convolver<T> convolver(p, size);
      for (int64_t job = begin; job < end; ++job) {
        convolver.run(p.outputs.band(job % bands), part(job / bands, size, tiles));
      }
    });
  });
}

}  // namespace

template <>
template <Isa>
void Convolution<Algorithm::winograd>::run() const {
  const Geometry& g = geometry;
  const Task task{g.in, inputs_of(g), outputs_of(g), x, filters, g.taps_last, false, epilogue, out};
  g.is_packed ? convolve_packed(task) : convolve(task, g.dtype);
}

template <>
template <Isa>
void InputGradient<Algorithm::winograd>::run() const {
  const Geometry& g = geometry;
  convolve({g.in, outputs_of(g), inputs_of(g), upstream, filters, g.taps_last, true, {}, out},
           g.dtype);
}

template <>
template <Isa>
void FilterGradient<Algorithm::winograd>::run() const {
  const Channels inputs = inputs_of(geometry), outputs = outputs_of(geometry);
  const int64_t tiles = tile_count(geometry.in);
  const int64_t across = inputs.bands_in_group(), pairs = across * outputs.bands();
  const int64_t size = even_share(tiles, pairs, 1), parts = ceil_div(tiles, size);
  const PartialSums partials(out, outputs.total() * 9 * inputs.each, parts);
  parallel_for(pairs * parts, kJobCost, [&](int64_t begin, int64_t end) {
    const GradientSummer summer(*this);
    for (int64_t job = begin; job < end; ++job) {
      const int64_t pair = job % pairs, index = job / pairs;
      const Range own = outputs.band(pair / across);
      with_dtype(geometry.dtype, [&]<class T>(T) {
        summer.run<T>(inputs.band(own.first / outputs.each, pair % across), own,
                      part(index, size, tiles), partials.at(index));
      });
    }
  });
  partials.finish();
}

template void Convolution<Algorithm::winograd>::run<kIsa>() const;
template void InputGradient<Algorithm::winograd>::run<kIsa>() const;
template void FilterGradient<Algorithm::winograd>::run<kIsa>() const;

}  // namespace cdk
