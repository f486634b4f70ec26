// The product of a block of rows and packed filters, with its epilogue.
#pragma once

#include "conv/packing.h"
#include "conv/sparse_product.h"

namespace cdk {
inline namespace CDK_ISA {

static_assert(kStrip == kLine);

constexpr int64_t kWidestPanel = std::max<int64_t>({kTileColumns, kPairedColumns, kSparseColumns});

// Applies an epilogue whose activation is a clamp, while the sums are in registers.
struct Finish {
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
    if (!is_clamp(e.activation)) return;
    const auto at_column = [&](const void* row) {
      return row ? static_cast<const float*>(row) + column : nullptr;
    };
    scale = at_column(e.scale), shift = at_column(e.shift), residual = at_column(e.residual);
    activation = e.activation;
  }

  CDK_INLINE void request_next_panel(const Product& p, const auto& sums) const {
    sums.request_beside(p.out + to_next_panel, p.out_stride);
    if (residual) sums.request_beside(residual + to_next_panel, p.out_stride);
  }

  int64_t to_next_panel;
  const float *scale = nullptr, *shift = nullptr, *residual = nullptr;
  Activation activation = Activation::none;
};

// A dense product's tiles request what comes next a little at a time, between their terms.
struct DenseExtras : Finish {
  CDK_INLINE void before(const Product& p, const auto& sums) const { request_next_panel(p, sums); }

  CDK_INLINE void with_terms(const Product& p) {
    for (int strip = 1; strip < kTileColumns / kStrip; ++strip)
      filters.request_at(strip * p.right_stride);
    filters.advance(), pixels.advance();
  }

  Upcoming pixels, filters;
};

// Each row of a sparse product requests its share of the next product's two sides.
struct SparseExtras : Finish {
  CDK_INLINE void before(const Product& p, const auto& sums) const {
    const int64_t row = sums.first_row;
    if (ends_panel) request_next_panel(p, sums);
    for (int k = 0; pixels && k < kSparseTerms; k += kLine)
      request(pixels + row * p.left_stride + k);
    for (int64_t term = row; term < kSparseTerms; term += p.rows) {
      const float* line = filters + term * kStrip;
      for (int strip = 0; strip < strips; ++strip, line += p.right_stride)
        hide(line), request(line, reads_filters_once);
    }
  }

  const float *pixels, *filters;  // `pixels` is null where an earlier panel has read them
  int strips;
  bool ends_panel, reads_filters_once;
};

// What a thread needs for sparse blocks of up to this many rows.
struct SparseScratch {
  SparseScratch(int64_t rows, int64_t depth, int64_t outputs)
      : panel(sparse_panel(outputs)),
        sums(rows * panel),
        nonzeros(new Nonzeros[rows * ceil_div(depth, kSparseTerms)]) {}

  const int64_t panel;
  // A panel's sums wait here. If they waited in the output, each thread's prefetcher would keep
  // taking its neighbour's cache lines.
  const Floats sums;
  const std::unique_ptr<Nonzeros[]> nonzeros;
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
  bool reads_filters_once = false;
  // Takes the place of `packed`. Each panel's filters go to its `out` when their turn comes.
  const Packing* late = nullptr;

  // Calls done(columns) when all rows have them. With `sparse`, it skips the zeros of `left`.
  template <class Done>
  void run(const SparseScratch* sparse, const Done& done) const {
    const auto end_panel = [&](Range panel) {
      if (!is_clamp(epilogue.activation)) apply(epilogue, out, out_stride, {0, rows}, panel);
      done(panel);
    };
    sparse ? run_sparse(*sparse, end_panel) : run_dense(end_panel);
  }

  void run_dense(const auto& end_panel) const {
    // About this many terms are summed in registers. Their part of the filters fits the
    // first-level cache.
    constexpr int64_t kChunk = kLanes == 16 ? 128 : 256;
    const int64_t size = ceil_div(depth, std::max<int64_t>(1, (depth + kChunk / 2) / kChunk));
    const int64_t panels = ceil_div(columns.count, kTileColumns);
    Upcoming next_block(left + rows * left_stride, rows * depth,
                        panels * turns_in_panel(rows, depth));
    for (int64_t column = columns.first; column < columns.last(); column += kTileColumns) {
      const Range panel{column, std::min<int64_t>(kTileColumns, columns.last() - column)};
      start_panel(panel);
      DenseExtras extras{{to_next(panel)}, next_block};
      for (int64_t term = 0; term < depth; term += size) {
        const Range terms{term, std::min(size, depth - term)};
        extras.filters = {filters_after(terms, panel), size * kStrip, turns_in_panel(rows, size)};
        if (terms.last() == depth) extras.take(epilogue, column);
        with_last_lanes(panel, [&](auto lanes) {
          multiply_panel<Form::packed>(product(terms, panel), lanes, extras);
        });
      }
      next_block = extras.pixels;
      end_panel(panel);
    }
  }

  void run_sparse(const SparseScratch& scratch, const auto& end_panel) const {
    const int64_t panels = ceil_div(columns.count, scratch.panel);
    for (int64_t index = 0; index < panels; ++index) {
      Range panel = share(index, panels, columns.count, kStrip);
      panel.first += columns.first;
      start_panel(panel);
      SparseExtras extras{{to_next(panel)}};
      extras.strips = scratch.panel / kStrip, extras.reads_filters_once = reads_filters_once;
      for (int64_t chunk = 0; chunk * kSparseTerms < depth; ++chunk) {
        const Range terms = part(chunk, kSparseTerms, depth);
        Product p = product(terms, panel);
        if (chunk > 0) p.start = scratch.sums.data(), p.start_stride = scratch.panel;
        extras.filters = filters_after(terms, panel);
        extras.ends_panel = terms.last() == depth;
        if (extras.ends_panel) {
          extras.pixels = index == panels - 1 ? left + rows * left_stride : nullptr;
          extras.take(epilogue, panel.first);
        } else {
          extras.pixels = index == 0 ? left + terms.last() : nullptr;
          p.out = scratch.sums.data(), p.out_stride = scratch.panel;
        }
        Nonzeros* const nonzeros = &scratch.nonzeros[chunk * rows];
        if (index == 0) find_nonzeros(p, nonzeros);
        with_last_lanes(
            panel, [&](auto lanes) { multiply_sparse(p, scratch.panel, nonzeros, lanes, extras); });
      }
      end_panel(panel);
    }
  }

  void start_panel(Range panel) const {
    if (late) pack_strips(*late, {panel.first / kStrip, ceil_div(panel.count, kStrip)}, late->out);
  }

  static void with_last_lanes(Range panel, const auto& f) {
    const int ragged = panel.count % kLanes;
    ragged ? f(ragged) : f(AllLanes{});
  }

  // From a panel's place in the map to the next one's. The last is followed by the next block's
  // first.
  int64_t to_next(Range panel) const {
    return panel.last() < columns.last() ? panel.count
                                         : columns.first - panel.first + rows * out_stride;
  }

  const float* filters_at(int64_t column, int64_t term) const {
    if (late) return late->out + term * kStrip + column % kStrip;
    return packed + (column / kStrip * depth + term) * kStrip + column % kStrip;
  }

  const float* filters_after(Range terms, Range panel) const {
    // Unpacked filters take as much memory, so these requests cover the next panel's.
    if (late) return late->matrix + panel.last() * depth + terms.first * kStrip;
    if (terms.last() < depth) return filters_at(panel.first, terms.last());
    return filters_at(panel.last() < columns.last() ? panel.last() : columns.first, 0);
  }

  Product product(Range terms, Range panel) const {
    float* const sums = out + panel.first;
    return {rows,           panel.count,
            terms.count,    left + terms.first,
            left_stride,    filters_at(panel.first, terms.first),
            depth * kStrip, sums,
            out_stride,     terms.first ? sums : nullptr,
            out_stride};
  }
};

}  // namespace CDK_ISA
}  // namespace cdk
