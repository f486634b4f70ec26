// A convolution as a product: [pixels, taps x inputs] times [taps x inputs, outputs]. For a
// pointwise one the left side is the map itself. Otherwise a few of its rows at a time are gathered
// in cache.
#include <numeric>

#include "conv/epilogue.h"

namespace cdk {
namespace {

constexpr int64_t kBlockPixels = 8 * kTileRows;  // they meet each part of the filters in cache
// About this many terms are summed in registers. Their part of the filters fits the first-level
// cache.
constexpr int64_t kChunk = kLanes == 16 ? 128 : 256;
static_assert(kStrip == kLine);

bool is_pointwise(const Geometry& g) { return g.kernel == 1 && g.stride == 1 && g.padding == 0; }

int64_t depth_of(const Geometry& g) { return g.kernel * g.kernel * g.in.channels; }

// Rows of a multiple of 4 KiB would share their cache sets.
int64_t padded(int64_t count) { return round_up(count, 2 * kLine) + kLine; }

// A pixel's patch: where it would start in the map, and the part of it that lies within the map.
struct Patch {
  int64_t corner, top, bottom, left, right;
};

// Calls f(row, patch) for each pixel. `row` counts from the first.
template <class F>
CDK_INLINE void for_each_patch(const Geometry& g, Range pixels, const F& f) {
  int64_t x = pixels.first % g.out.width, y = pixels.first / g.out.width % g.out.height;
  int64_t image = pixels.first / (g.out.width * g.out.height);
  for (int64_t row = 0; row < pixels.count;
       x = 0, image += ++y == g.out.height, y %= g.out.height) {
    const int64_t top = y * g.stride - g.padding, start = (image * g.in.height + top) * g.in.width;
    const int64_t first = std::max<int64_t>(0, -top), last = std::min(g.kernel, g.in.height - top);
    for (; x < g.out.width && row < pixels.count; ++x, ++row) {
      const int64_t left = x * g.stride - g.padding;
      f(row, Patch{(start + left) * g.in.channels, first, last, std::max<int64_t>(0, -left),
                   std::min(g.kernel, g.in.width - left)});
    }
  }
}

// Calls f(term, offset, count) for each line of a patch, with its place in the patch and in the
// map.
template <class F>
CDK_INLINE void for_each_line(const Geometry& g, const Patch& p, const F& f) {
  const int64_t channels = g.in.channels;
  for (int64_t line = p.top; line < p.bottom; ++line) {
    f((line * g.kernel + p.left) * channels, p.corner + (line * g.in.width + p.left) * channels,
      (p.right - p.left) * channels);
  }
}

// Copies some terms of each pixel's patch into a row of `out`. It writes whole vectors, and each
// line overwrites the surplus of the one before.
CDK_LOOP void gather(const Geometry g, const float* x, Range pixels, Range terms, float* out,
                     int64_t stride) {
  const int64_t run = g.kernel * g.in.channels, pitch = g.in.width * g.in.channels;
  const int64_t last_safe =
      terms.count == depth_of(g) ? (g.in.rows * g.in.height - g.kernel) * pitch - kLanes : -1;
  for_each_patch(g, pixels, [&](int64_t row, const Patch& p) {
    float* to = out + row * stride;
    if (p.bottom - p.top < g.kernel || p.right - p.left < g.kernel) {
      for (int64_t i = 0; i < terms.count; i += kLanes) store(to + i, Vec{});
    } else if (p.corner <=
               last_safe) {  // a stem's lines are so short that any more tests would show
      const float* from = x + p.corner;
      for (int64_t line = 0; line < g.kernel; ++line, from += pitch, to += run) {
        store(to, load_ahead(from, AllLanes{}));
        for (int64_t i = kLanes; i < run; i += kLanes) store(to + i, load(from + i));
      }
      return;
    }
    for_each_line(g, p, [&](int64_t term, int64_t offset, int64_t count) {
      const int64_t first = std::max(term, terms.first),
                    last = std::min(term + count, terms.last());
      for_each_vector(last - first, [&](int64_t i, auto lanes) {
        store(to + first - terms.first + i, load(x + offset + first - term + i, lanes));
      });
    });
  });
}

// The adjoint of `gather`, for whole patches.
CDK_LOOP void scatter(const Geometry g, const float* patches, int64_t stride, Range pixels,
                      float* x) {
  for_each_patch(g, pixels, [&](int64_t row, const Patch& p) {
    for_each_line(g, p, [&](int64_t term, int64_t offset, int64_t count) {
      for_each_vector(count, [&](int64_t i, auto lanes) {
        const Vec added = load(patches + row * stride + term + i, lanes);
        store(x + offset + i, load(x + offset + i, lanes) + added, lanes);
      });
    });
  });
}

// One side of the filters' gradient: some terms of the patches of a few pixels at a time.
class Operand {
 public:
  static constexpr int64_t kPixels = 64, kMostTerms = 256;

  Operand(const Geometry& g, const void* map) : g_(g), map_(static_cast<const float*>(map)) {
    std::fill_n(copy_.data(), kPixels * padded(kMostTerms),
                0.0f);  // idle lanes must not be subnormal
  }

  // A narrow map serves as it is. The rows of a wide one would share their cache sets.
  void read(Range pixels, Range terms) {
    const int64_t channels = g_.in.channels;
    if (is_pointwise(g_) && channels % kLanes == 0 && channels % 128 != 0) {
      data = map_ + pixels.first * channels + terms.first, stride = channels;
    } else {
      data = copy_.data(), stride = padded(kMostTerms);
      gather(g_, map_, pixels, terms, copy_.data(), stride);
    }
    width_ = terms.count, column_ = 0;
    upcoming_ = map_ + pixels.last() * channels + terms.first;
    lines_ = is_pointwise(g_) ? kPixels * ceil_div(width_, kLine) : 0;
  }

  int64_t lines() const { return lines_; }

  // Requests the next few lines of the pixels that follow.
  CDK_INLINE void fetch(int64_t count) {
    for (count = std::min(count, lines_), lines_ -= count; count > 0; --count) {
      request(upcoming_ + column_);
      if ((column_ += kLine) >= width_) column_ = 0, upcoming_ += g_.in.channels;
    }
  }

  const float* data;
  int64_t stride;

 private:
  const Geometry g_;
  const float *const map_, *upcoming_;
  int64_t width_, column_, lines_;
  const Floats copy_{kPixels * padded(kMostTerms)};
};

// While the filters' gradient sums some pixels, each tile requests its share of those that follow.
struct NextPixels : NoExtras {
  CDK_INLINE void before(const Product& p, const auto& sums) const {
    left.fetch(of_left), right.fetch(of_right);
    sums.request_beside(p.out, p.out_stride);
  }

  Operand &left, &right;
  int64_t of_left, of_right;
};

// What a block's tiles do beside their sums. They request what comes next, and apply an epilogue
// whose activation is a clamp while they are in registers.
struct Finish {
  CDK_INLINE void before(const Product& p, const auto& sums) const {
    sums.request_beside(p.out + to_next_panel, p.out_stride);
    if (residual) sums.request_beside(residual + to_next_panel, p.out_stride);
  }

  CDK_INLINE void with_terms(const Product& p) {
    for (int strip = 1; strip < kTileColumns / kStrip; ++strip)
      filters.request_at(strip * p.right_stride);
    filters.advance(), pixels.advance();
  }

  CDK_INLINE void after(const Product& p, auto& sums) const {
    if (scale) {
      sums.beside_columns([&](Vec& sum, int64_t column, auto lanes) {
        sum = sum * load(scale + column, lanes) + load(shift + column, lanes);
      });
    } else if (shift) {
      sums.add(shift, 0);
    }
    if (residual) sums.add(residual, p.out_stride);
    if (activation != Activation::none)
      sums.for_each([clamp = Clamp(activation)](Vec& sum, int, int) { sum = clamp(sum); });
  }

  void take(const Epilogue& e, int64_t column) {
    const auto at_column = [&](const void* row) {
      return row ? static_cast<const float*>(row) + column : nullptr;
    };
    scale = at_column(e.scale), shift = at_column(e.shift), residual = at_column(e.residual);
    activation = e.activation;
  }

  Upcoming pixels, filters;
  int64_t to_next_panel;
  const float *scale = nullptr, *shift = nullptr, *residual = nullptr;
  Activation activation = Activation::none;
};

// Some columns of the product of a block of rows and a packed matrix.
struct Block {
  const float* left;
  int64_t left_stride, rows;
  const float* packed;
  int64_t depth;
  Range columns;
  float* out;
  int64_t out_stride;
  Epilogue epilogue = {};  // its residual starts with these rows

  // Calls done(columns) when all rows have them.
  template <class Done>
  void run(const Done& done) const {
    const int64_t size = ceil_div(depth, std::max<int64_t>(1, (depth + kChunk / 2) / kChunk));
    const int64_t panels = ceil_div(columns.count, kTileColumns);
    const bool ends_in_registers = is_clamp(epilogue.activation);
    Upcoming next_block(left + rows * left_stride, rows * depth,
                        panels * turns_in_panel(rows, depth));
    for (int64_t column = columns.first; column < columns.last(); column += kTileColumns) {
      const Range panel{column, std::min<int64_t>(kTileColumns, columns.last() - column)};
      const int64_t following = panel.last() < columns.last() ? panel.last() : columns.first;
      Finish finish{
          next_block, {}, following - column + (following > column ? 0 : rows * out_stride)};
      for (int64_t term = 0; term < depth; term += size) {
        const bool is_last = term + size >= depth;
        finish.filters = {is_last ? filters_at(following, 0) : filters_at(column, term + size),
                          size * kStrip, turns_in_panel(rows, size)};
        if (is_last && ends_in_registers) finish.take(epilogue, column);
        add_terms({term, std::min(size, depth - term)}, panel, finish);
      }
      next_block = finish.pixels;
      if (!ends_in_registers) apply(epilogue, out, out_stride, {0, rows}, panel);
      done(panel);
    }
  }

  const float* filters_at(int64_t column, int64_t term) const {
    return packed + (column / kStrip * depth + term) * kStrip + column % kStrip;
  }

  void add_terms(Range terms, Range panel, Finish& finish) const {
    float* const sums = out + panel.first;
    const Product p{rows,           panel.count,
                    terms.count,    left + terms.first,
                    left_stride,    filters_at(panel.first, terms.first),
                    depth * kStrip, sums,
                    out_stride,     terms.first ? sums : nullptr,
                    out_stride};
    if (const int ragged = panel.count % kLanes)
      return multiply_panel<Form::packed>(p, ragged, finish);
    multiply_panel<Form::packed>(p, AllLanes{}, finish);
  }
};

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

  // Calls f(pixels, columns) for each of a job's blocks.
  template <class F>
  void for_each_block(int64_t job, const F& f) const {
    const Range rows = share(job / across_, jobs_ / across_, rows_, kTileRows);
    const Range columns = share(job % across_, across_, columns_, kTileColumns);
    const int64_t blocks =
        columns.count ? std::max<int64_t>(rows.count / kBlockPixels, rows.count > 0) : 0;
    for (int64_t block = 0; block < blocks; ++block) {
      const Range own = share(block, blocks, rows.count, kTileRows);
      f(Range{rows.first + own.first, own.count}, columns);
    }
  }

  static constexpr int64_t kMostPixels = 2 * kBlockPixels;  // in a block

 private:
  int64_t rows_, columns_, jobs_, across_ = 1;
};

}  // namespace

template <Isa>
void Packing::run() const {
  parallel_for(ceil_div(columns, kStrip), depth * kStrip, [&](int64_t begin, int64_t end) {
    for (int64_t column = begin * kStrip; column < end * kStrip; column += kLanes) {
      float* const to = out + column / kStrip * depth * kStrip + column % kStrip;
      const int present = std::clamp<int64_t>(columns - column, 0, kLanes);
      int64_t term = 0;
      for (; present == kLanes && is_transposed && term + kLanes <= depth; term += kLanes) {
        const Square square = transposed(load_square(matrix + column * depth + term, depth));
        for (int i = 0; i < kLanes; ++i) store(to + (term + i) * kStrip, square[i]);
      }
      for (; present == kLanes && !is_transposed && term < depth; ++term) {
        __builtin_prefetch(matrix + (term + 16) * columns + column);
        store(to + term * kStrip, load(matrix + term * columns + column));
      }
      for (; term < depth; ++term) {
        for (int i = 0; i < kLanes; ++i) {
          const int64_t at =
              is_transposed ? (column + i) * depth + term : term * columns + column + i;
          to[term * kStrip + i] = i < present ? matrix[at] : 0;
        }
      }
    }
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
  std::vector<Moments> gathered(moments ? grid.jobs() : 0, Moments(outputs));
  for_each_job(grid.jobs(), [&](int64_t job) {
    const int64_t stride = is_pointwise(g) ? depth : padded(depth);
    const Floats patches(is_pointwise(g) ? 0 : Grid::kMostPixels * stride);
    grid.for_each_block(job, [&](Range pixels, Range columns) {
      if (!is_pointwise(g)) gather(g, input, pixels, {0, depth}, patches.data(), stride);
      Epilogue own = epilogue;
      if (own.residual)
        own.residual = static_cast<const float*>(own.residual) + pixels.first * outputs;
      const Block block{is_pointwise(g) ? input + pixels.first * depth : patches.data(),
                        stride,
                        pixels.count,
                        static_cast<const float*>(filters),
                        depth,
                        columns,
                        map + pixels.first * outputs,
                        outputs,
                        own};
      block.run([&](Range panel) {
        if (moments) gathered[job].add(map, pixels, panel);
      });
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
    const Geometry backward{g.out, g.in, 1, 1, 0, g.dtype};
    return Convolution<Algorithm::direct>{backward, upstream, filters, {}, out, nullptr}
        .run<kIsa>();
  }
  const int64_t depth = depth_of(g), stride = padded(depth), outputs = g.out.channels;
  const int64_t area = g.out.height * g.out.width, size = g.in.height * g.in.width * g.in.channels;
  float* const map = static_cast<float*>(out);
  parallel_for(g.in.rows, area * depth, [&](int64_t begin, int64_t end) {
    const Floats patches(kBlockPixels * stride);
    for (int64_t first = begin * area, cleared = begin; first < end * area; first += kBlockPixels) {
      const Range pixels{first, std::min(kBlockPixels, end * area - first)};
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
      block.run([](Range) {});
      scatter(g, patches.data(), stride, pixels, map);
    }
  });
}

// A job sums one square of the gradient, which stays in cache, over some of the pixels.
template <>
template <Isa>
void FilterGradient<Algorithm::direct>::run() const {
  constexpr int64_t kSide = Operand::kMostTerms, kPixels = Operand::kPixels;
  const Geometry& g = geometry;
  const Geometry pointwise{g.out, g.out, 1, 1, 0, g.dtype};
  const int64_t depth = depth_of(g), outputs = g.out.channels, stride = padded(kSide);
  const int64_t across = ceil_div(depth, kSide), down = ceil_div(outputs, kSide),
                squares = across * down;
  const int64_t threads = threads_for(g.out.pixels() * depth * outputs);
  const int64_t parts =
      std::min(squares >= 4 * threads ? 1 : threads / std::gcd(threads, squares), g.out.pixels());
  // Vectors run along the outputs where the terms would leave more of their lanes idle.
  const auto used = [](int64_t count) {
    return count / double(round_up(count, count > kTileColumns ? kTileColumns / 2 : kTileColumns));
  };
  const bool is_turned = used(outputs) > 1.05 * used(depth);
  const PartialSums partials(out, outputs * depth, parts);
  parallel_for(squares * parts, kSide * kSide, [&](int64_t begin, int64_t end) {
    Operand patches(g, x), grads(pointwise, upstream);
    Operand &left = is_turned ? patches : grads, &right = is_turned ? grads : patches;
    const Floats sums(kSide * stride);
    for (int64_t job = begin; job < end; ++job) {
      const Range terms = share(job % across, across, depth, kLine),
                  own = share(job / across % down, down, outputs, kLine);
      const Range all = share(job / squares, parts, g.out.pixels());
      for (int64_t done = 0; done < all.count; done += kPixels) {
        const Range pixels{all.first + done, std::min(kPixels, all.count - done)};
        patches.read(pixels, terms);
        grads.read(pixels, own);
        const int64_t rows = is_turned ? terms.count : own.count,
                      width = is_turned ? own.count : terms.count;
        const int64_t tiles = ceil_div(rows, kTileRows) * ceil_div(width, kTileColumns);
        const int64_t of_left = ceil_div(left.lines(), tiles),
                      of_right = ceil_div(right.lines(), tiles);
        multiply<Form::turned>(
            {rows, width, pixels.count, left.data, left.stride, right.data, right.stride,
             sums.data(), stride, done ? sums.data() : nullptr, stride},
            NextPixels{{}, left, right, of_left, of_right});
      }
      for (int64_t o = 0; o < own.count; ++o) {
        float* const row = partials.at(job / squares) + (own.first + o) * depth + terms.first;
        if (!is_turned) copy(sums.data() + o * stride, terms.count, row);
        for (int64_t term = 0; is_turned && term < terms.count; ++term)
          row[term] = sums.data()[term * stride + o];
      }
    }
  });
  partials.finish();
}

template void Packing::run<kIsa>() const;
template void Convolution<Algorithm::direct>::run<kIsa>() const;
template void InputGradient<Algorithm::direct>::run<kIsa>() const;
template void FilterGradient<Algorithm::direct>::run<kIsa>() const;

}  // namespace cdk
