// See Note [Graph chain]. A block takes one face through every layer, which meet in global memory.
// Backward leaves each row's terms in scratch, and a second kernel sums them in a fixed order.
#include <utility>

#include "common/gpu.h"
#include "graph/params.h"

namespace cdk {
namespace {

constexpr int kColumns = 64, kDepth = 32, kRowStep = kThreads / kColumns;

// The odd widths keep a column out of a single memory bank.
struct Tiles {
  float left[kMaxNodes][kDepth + 1], right[kColumns][kDepth + 1], product[kMaxNodes][kColumns + 1];
};

// One face's rows of a matrix. Columns past its width read as 0.
struct Face {
  Rows rows;
  int64_t first;

  __device__ float operator()(int r, int64_t c) const {
    return c < rows.width ? read(rows.data, rows.dtype, (first + r) * rows.width + c) : 0;
  }
  __device__ void set(int r, int64_t c, float value) const {
    if (c < rows.width) write(rows.data, rows.dtype, (first + r) * rows.width + c, value);
  }
};

// Sets t.product to kColumns columns, from `start`, of X W' + b if kForward and else of G W.
template <bool kForward>
__device__ void multiply(Tiles& t, int nodes, const Face& left, const GraphLayer& layer,
                         int64_t start) {
  const int64_t in = layer.input.width, out = layer.output.width;
  const int column = threadIdx.x % kColumns, row = threadIdx.x / kColumns;
  float sums[kMaxNodes / kRowStep] = {};
  for (int64_t k0 = 0; k0 < left.rows.width; k0 += kDepth) {
    for (int i = threadIdx.x; i < nodes * kDepth; i += kThreads)
      t.left[i / kDepth][i % kDepth] = left(i / kDepth, k0 + i % kDepth);
    for (int i = threadIdx.x; i < kColumns * kDepth; i += kThreads) {
      const int c = kForward ? i / kDepth : i % kColumns, k = kForward ? i % kDepth : i / kColumns;
      const int64_t o = kForward ? start + c : k0 + k, j = kForward ? k0 + k : start + c;
      t.right[c][k] = o < out && j < in ? layer.weight[o * in + j] : 0;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < kMaxNodes / kRowStep; ++i) {
      if (row + i * kRowStep >= nodes) break;
      for (int k = 0; k < kDepth; ++k)
        sums[i] += t.left[row + i * kRowStep][k] * t.right[column][k];
    }
    __syncthreads();
  }
  const float bias = kForward && start + column < out ? layer.bias[start + column] : 0;
#pragma unroll
  for (int i = 0; i < kMaxNodes / kRowStep; ++i)
    t.product[row + i * kRowStep][column] = sums[i] + bias;
  __syncthreads();
}

// Calls f(row, column) over a face's rows and kColumns columns.
template <class F>
__device__ void for_each_cell(int nodes, const F& f) {
  for (int r = threadIdx.x / kColumns; r < nodes; r += kRowStep) f(r, threadIdx.x % kColumns);
}

// Row r of A V, or with kTransposed of A' V, where value(row) is a column of V.
template <bool kTransposed, class F>
__device__ float mix(const float* adjacency, int n, int r, const F& value) {
  const int i = r % n;
  float sum = 0;
  for (int j = 0; j < n; ++j)
    sum += adjacency[kTransposed ? j * n + i : i * n + j] * value(r - i + j);
  return sum;
}

__device__ float dropout_multiplier(const GraphChain& c, int64_t row, int64_t unit) {
  if (!c.seed) return 1;
  float u[4];
  draw_uniform(*c.seed, row, unit / 4, u);
  const float draw = unit & 2 ? (unit & 1 ? u[3] : u[2]) : (unit & 1 ? u[1] : u[0]);
  return draw < c.dropout ? -0.0f : c.kept_scale;
}

__device__ void project_row(const GraphForward& p, int g, int i, float* row) {
  const int n = p.chain.graphs[g].nodes;
  float sum = 0;
  for (int j = 0; j < n; ++j) {
    float a = p.chain.graphs[g].adjacency[i * n + j];
    if (p.mask && g == 1) a *= p.mask[i * n + j];
    sum += row[j] = p.mask && a < 0 ? 0 : a;
  }
  for (int j = 0; j < n; ++j) {
    if (p.mask) row[j] = sum == 0 ? i == j : row[j] / sum;
    if (blockIdx.x == 0) p.used[g][i * n + j] = row[j];
  }
}

__global__ void __launch_bounds__(kThreads) forward_kernel(const __grid_constant__ GraphForward p) {
  __shared__ Tiles t;
  __shared__ float adjacency[kGraphs][kMaxNodes * kMaxNodes];
  const GraphChain& c = p.chain;
  if (const int g = threadIdx.x / kMaxNodes, i = threadIdx.x % kMaxNodes;
      g < kGraphs && i < c.graphs[g].nodes)
    project_row(p, g, i, adjacency[g] + i * c.graphs[g].nodes);
  if (c.batch == 0) return;
  const int64_t first = int64_t{blockIdx.x} * c.nodes;
  for (int l = 0; l < c.layer_count; ++l) {
    const GraphLayer& layer = c.layers[l];
    const Face x{layer.input, first}, y{layer.output, first};
    for (int64_t start = 0; start < layer.output.width; start += kColumns) {
      multiply<true>(t, c.nodes, x, layer, start);
      for_each_cell(c.nodes, [&](int r, int column) {
        float z = mix<false>(adjacency[layer.graph], c.graphs[layer.graph].nodes, r,
                             [&](int j) { return t.product[j][column]; });
        if (l == 0) z = c.relu && z <= 0 ? 0 : z * dropout_multiplier(c, first + r, start + column);
        y.set(r, start + column, z);
      });
      __syncthreads();
    }
  }
}

// A layer's parts of the scratch. The shares of the layers that use one graph are adjacent.
struct LayerScratch {
  Rows grad, mixed, shares;
};

struct Backward {
  GraphBackward op;
  LayerScratch scratch[kMaxLayers];
};

__global__ void __launch_bounds__(kThreads) backward_kernel(const __grid_constant__ Backward p) {
  __shared__ Tiles t;
  __shared__ float inputs[kMaxNodes][kColumns + 1];
  const GraphChain& c = p.op.chain;
  const int64_t first = int64_t{blockIdx.x} * c.nodes;
  for (int l = c.layer_count - 1; l >= 0; --l) {
    const GraphLayer& layer = c.layers[l];
    const float* adjacency = c.graphs[layer.graph].adjacency;
    const int n = c.graphs[layer.graph].nodes;
    const int64_t out = layer.output.width;
    const Face x{layer.input, first}, y{layer.output, first}, g{p.scratch[l].grad, first};
    const Face upstream{l + 1 == c.layer_count ? p.op.grad_out : g.rows, first};
    const Face grad_x{l == 0 ? p.op.grad_x : p.scratch[l - 1].grad, first};
    const Face mixed{p.scratch[l].mixed, first}, shares{p.scratch[l].shares, first};

    for (int64_t start = 0; start < out; start += kColumns) {
      for_each_cell(c.nodes, [&](int r, int column) {
        const int64_t unit = start + column;
        const bool shut = l == 0 && c.relu && __float_as_uint(y(r, unit)) == 0;
        const float by = l == 0 ? dropout_multiplier(c, first + r, unit) : 1;
        g.set(r, unit, shut ? 0 : upstream(r, unit) * by);
      });
    }
    __syncthreads();
    for (int64_t start = 0; start < out; start += kColumns) {
      for_each_cell(c.nodes, [&](int r, int column) {
        mixed.set(r, start + column,
                  mix<true>(adjacency, n, r, [&](int j) { return g(j, start + column); }));
      });
    }
    // Entry (r, j) of the shares always belongs to the same thread.
    for (int e = threadIdx.x; e < c.nodes * n; e += kThreads) {
      float through_bias = 0;
      for (int64_t o = 0; o < out; ++o) through_bias += g(e / n, o) * layer.bias[o];
      shares.set(e / n, e % n, through_bias);
    }
    for (int64_t start = 0; start < layer.input.width; start += kColumns) {
      for_each_cell(c.nodes, [&](int r, int column) { inputs[r][column] = x(r, start + column); });
      multiply<false>(t, c.nodes, g, layer, start);
      const int columns = min(int64_t{kColumns}, layer.input.width - start);
      for (int e = threadIdx.x; e < c.nodes * n; e += kThreads) {
        const int r = e / n, j = e % n;
        float dot = shares(r, j);
        for (int k = 0; k < columns; ++k) dot += t.product[r][k] * inputs[r - r % n + j][k];
        shares.set(r, j, dot + 0 * dot);  // NaN if infinite
      }
      for_each_cell(c.nodes, [&](int r, int column) {
        grad_x.set(r, start + column,
                   mix<true>(adjacency, n, r, [&](int j) { return t.product[j][column]; }));
      });
      __syncthreads();
    }
  }
}

constexpr int kSide = 16, kSumRows = 64;
static_assert(kSide * kSide == kThreads);

// left' [right, 1] over `count` rows: the product goes to `out`, and after it the last column.
struct Sum {
  Rows left, right;
  int64_t count, first_block;
  float* out;

  __host__ __device__ int64_t tiles_across() const { return right.width / kSide + 1; }
};

struct Sums {
  Sum jobs[kMaxLayers + kGraphs];
  int count;
};

__global__ void __launch_bounds__(kThreads) sums_kernel(const __grid_constant__ Sums p) {
  __shared__ float left[kSumRows][kSide], right[kSumRows][kSide];
  int index = p.count - 1;
  while (p.jobs[index].first_block > blockIdx.x) --index;
  const Sum& job = p.jobs[index];
  const int64_t tile = blockIdx.x - job.first_block, height = job.left.width,
                width = job.right.width;
  const int64_t top = tile / job.tiles_across() * kSide, start = tile % job.tiles_across() * kSide;
  const int y = threadIdx.x / kSide, x = threadIdx.x % kSide;
  float total = 0;
  for (int64_t first = 0; first < job.count; first += kSumRows) {
    for (int r = y; r < kSumRows; r += kSide) {
      const bool present = first + r < job.count;
      left[r][x] = present ? Face{job.left, first}(r, top + x) : 0;
      right[r][x] = start + x == width ? 1 : present ? Face{job.right, first}(r, start + x) : 0;
    }
    __syncthreads();
    float part = 0;
    for (int r = 0; r < kSumRows; ++r) part += left[r][y] * right[r][x];
    total += part;
    __syncthreads();
  }
  const int64_t i = top + y, j = start + x;
  if (i < height && j <= width) job.out[j == width ? height * width + i : i * width + j] = total;
}

}  // namespace

void GraphForward::run_on(void* stream) const {
  launch(forward_kernel, std::max<int64_t>(chain.batch, 1), stream, *this);
}

void GraphBackward::run_on(void* stream) const {
  const int64_t rows = chain.batch * chain.nodes;
  float* next = scratch;
  const auto take = [&](int64_t width) {
    return Rows{std::exchange(next, next + rows * width), Dtype::float32, width};
  };
  Sums sums{};
  int64_t blocks = 0;
  const auto add_sum = [&](Rows left, Rows right, int64_t count, int64_t grads_at) {
    const Sum& job = sums.jobs[sums.count++] = {left, right, count, blocks, grads + grads_at};
    blocks += ceil_div(left.width, kSide) * job.tiles_across();
  };

  Backward params{*this};
  for (int l = 0; l < chain.layer_count; ++l) {
    const GraphLayer& layer = chain.layers[l];
    params.scratch[l].grad = take(layer.output.width);
    add_sum(params.scratch[l].mixed = take(layer.output.width), layer.input, rows, layer.grads_at);
  }
  for (int g = 0; g < kGraphs; ++g) {
    const int64_t n = chain.graphs[g].nodes;
    const Rows shares{next, Dtype::float32, n * n};
    int64_t count = 0;
    for (int l = 0; l < chain.layer_count; ++l) {
      if (chain.layers[l].graph != g) continue;
      params.scratch[l].shares = take(n);
      count += rows / n;
    }
    add_sum(shares, {}, count, chain.graphs[g].grads_at);
  }
  launch(backward_kernel, chain.batch, stream, params);
  launch(sums_kernel, blocks, stream, sums);
}

}  // namespace cdk
