// See Note [Graph chain]. Each thread takes one run of faces, a cache-sized tile at a time, and has
// its own sums of the parameters' gradients. Those are added in a fixed order.
#include <cmath>
#include <deque>
#include <numeric>
#include <span>
#include <vector>

#include "common/philox.h"
#include "graph/matrix.h"

namespace cdk {
namespace {

constexpr int64_t kTile = 64;  // rows

std::span<const GraphLayer> layers_of(const GraphChain& c) {
  return {c.layers, static_cast<size_t>(c.layer_count)};
}

int64_t widest(const GraphChain& c) {
  int64_t width = c.layers[0].input.width;
  for (const GraphLayer& layer : layers_of(c)) width = std::max(width, layer.output.width);
  return width;
}

int64_t count_parts(const GraphChain& c) {
  const int64_t products = c.batch * c.nodes * c.layers[0].input.width * c.layers[0].output.width;
  return std::clamp<int64_t>(products >> 18, 1, thread_count());
}

template <class F>
void for_each_part(int64_t parts, const F& f) {
  parallel_for(parts, 1 << 18, [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) f(part);
  });
}

// Calls f(first row, rows) for each tile of whole faces in one part.
template <class F>
void for_each_tile(const GraphChain& c, int64_t part, int64_t parts, const F& f) {
  const int64_t end = c.batch * (part + 1) / parts, faces = kTile / c.nodes;
  for (int64_t face = c.batch * part / parts; face < end; face += faces)
    f(face * c.nodes, std::min(faces, end - face) * c.nodes);
}

template <Form kForm>
void mix(const float* adjacency, int n, const Matrix& in, const Matrix& out, int64_t rows,
         int64_t width) {
  for (int64_t r = 0; r < rows; r += n)
    multiply<kForm>({n, width, n, adjacency, n, in[r], in.stride, out[r], out.stride});
}

// Calls f(vector, dropout's multipliers) over one row of the first layer's output.
template <class F>
CDK_INLINE void for_each_activation(const GraphChain& c, int64_t row, const F& f) {
  const int64_t width = c.layers[0].output.width;
  const Vec rate = broadcast(c.dropout), kept = broadcast(c.kept_scale), dropped = -Vec{};
  if (c.seed) {
    for_each_draw(*c.seed, row, width,
                  [&](int64_t unit, Vec u) { f(unit / kLanes, u < rate ? dropped : kept); });
  } else if (c.relu) {
    for (int64_t v = 0; v * kLanes < width; ++v) f(v, kept);
  }
}

CDK_INLINE void activate(const GraphChain& c, int64_t row, Vec* z) {
  for_each_activation(c, row, [=, relu = c.relu](int64_t v, Vec by) {
    z[v] = relu ? (z[v] <= 0 ? Vec{} : z[v] * by) : z[v] * by;
  });
}

// After a ReLU the output's sign bit is dropout's mask, so only a row with a NaN draws again.
CDK_INLINE void activate_backward(const GraphChain& c, int64_t row, const Vec* out, Vec* grad) {
  const int64_t vectors = ceil_div(c.layers[0].output.width, kLanes);
  const auto scale = [=, relu = c.relu](int64_t v, Vec by) {
    grad[v] = relu ? ((IntVec)out[v] == 0 ? Vec{} : grad[v] * by) : grad[v] * by;
  };
  if (!c.relu || std::isnan(sum_lanes(std::accumulate(out, out + vectors, Vec{})))) {
    return for_each_activation(c, row, scale);
  }
  const Vec kept = broadcast(c.kept_scale), dropped = -Vec{};
  for (int64_t v = 0; v < vectors; ++v) scale(v, (IntVec)out[v] < 0 ? dropped : kept);
}

void project(const GraphForward& p, int g) {
  const int n = p.chain.graphs[g].nodes;
  float* a = p.used[g];
  std::copy_n(p.chain.graphs[g].adjacency, n * n, a);
  if (!p.mask) return;
  for (int e = 0; e < n * n; ++e) a[e] = std::max(g == 1 ? a[e] * p.mask[e] : a[e], 0.0f);
  for (int i = 0; i < n; ++i, a += n) {
    const float sum = std::accumulate(a, a + n, 0.0f);
    for (int j = 0; j < n; ++j) a[j] = sum == 0 ? i == j : a[j] / sum;
  }
}

Rows as_rows(const float* data, int64_t width) {
  return {const_cast<float*>(data), Dtype::float32, width};
}

// The transposed weight, with the bias as one more row.
void pack_transposed(const GraphLayer& layer, const Matrix& packed) {
  const int64_t in = layer.input.width, out = layer.output.width;
  for (int64_t o = 0; o < out; o += kLanes) {
    const int64_t lanes = std::min<int64_t>(kLanes, out - o);
    for (int64_t k = 0; k <= in; ++k) {
      const float* column = k < in ? layer.weight + o * in + k : layer.bias + o;
      float* row = packed[k] + o;
      if (lanes < kLanes) store(row, Vec{});
      for (int64_t i = 0; i < lanes; ++i) row[i] = column[k < in ? i * in : i];
    }
  }
}

CDK_FLATTEN void forward_part(const GraphForward& p, const std::deque<Matrix>& weights,
                              int64_t part, int64_t parts) {
  const GraphChain& c = p.chain;
  const Matrix x(kTile, widest(c)), support(kTile, widest(c));
  for_each_tile(c, part, parts, [&](int64_t first, int64_t rows) {
    x.read(c.layers[0].input, first, rows);
    for (int l = 0; l < c.layer_count; ++l) {
      const GraphLayer& layer = c.layers[l];
      const int64_t in = layer.input.width, out = layer.output.width;
      const Matrix& w = weights[l];
      multiply({rows, out, in, x[0], x.stride, w[0], w.stride, support[0], support.stride, w[in]});
      const int n = c.graphs[layer.graph].nodes;
      mix<Form::plain>(p.used[layer.graph], n, support, x, rows, out);
      for (int64_t r = 0; l == 0 && r < rows; ++r) activate(c, first + r, x.vectors(r));
      x.write(layer.output, first, rows);
    }
  });
}

// One thread's sums for one layer. Adjacency entries stay vectors, to be summed over lanes last.
struct LayerSums {
  LayerSums(const GraphLayer& layer, int n)
      : weight(layer.output.width, layer.input.width),
        bias(ceil_div(layer.output.width, kLanes)),
        adjacency(n * n) {
    std::fill(weight[0], weight[layer.output.width], 0.0f);
  }
  Matrix weight;
  std::vector<Vec> bias, adjacency;
};

// dA += T X' + (G b) 1' for each graph in a tile.
void add_adjacency_gradient(const GraphLayer& layer, int n, const Matrix& g, const Matrix& t,
                            const Matrix& x, int64_t rows, Vec* sums) {
  const int64_t vectors = ceil_div(layer.input.width, kLanes);
  for (int64_t r = 0; r < rows; ++r) {
    const int64_t i = r % n;
    Vec through_bias{};
    for_each_vector(layer.output.width, [&](int64_t c, auto lanes) {
      through_bias += load(g[r] + c) * load(layer.bias + c, lanes);
    });
    for_each_block<6>(n, [&](int64_t j, auto count) {
      Vec dots[count];
      for (int k = 0; k < count; ++k) dots[k] = through_bias;
      for (int64_t v = 0; v < vectors; ++v) {
        for (int k = 0; k < count; ++k) dots[k] += t.vectors(r)[v] * x.vectors(r - i + j + k)[v];
      }
      for (int k = 0; k < count; ++k) sums[i * n + j + k] += dots[k] + 0 * dots[k];
    });
  }
}

// Leaves this part's share of the flat gradient in `grads`.
CDK_FLATTEN void backward_part(const GraphBackward& p, const std::deque<Matrix>& weights,
                               int64_t part, int64_t parts, float* grads) {
  const GraphChain& c = p.chain;
  const Matrix g(kTile, widest(c)), x(kTile, widest(c)), work(kTile, widest(c));
  std::deque<LayerSums> sums;
  for (const GraphLayer& layer : layers_of(c))
    sums.emplace_back(layer, c.graphs[layer.graph].nodes);
  for_each_tile(c, part, parts, [&](int64_t first, int64_t rows) {
    g.read(p.grad_out, first, rows);
    if (c.relu && c.layer_count == 1) x.read(c.layers[0].output, first, rows);
    for (int l = c.layer_count - 1; l >= 0; --l) {
      for (int64_t r = 0; l == 0 && r < rows; ++r) {  // x still holds this layer's output
        activate_backward(c, first + r, x.vectors(r), g.vectors(r));
      }
      const GraphLayer& layer = c.layers[l];
      const int64_t in = layer.input.width, out = layer.output.width;
      const int n = c.graphs[layer.graph].nodes;
      const float* const adjacency = c.graphs[layer.graph].adjacency;
      const Matrix &w = weights[l], &dw = sums[l].weight;
      x.read(layer.input, first, rows);
      mix<Form::turned>(adjacency, n, g, work, rows, out);
      multiply<Form::turned>({out, in, rows, work[0], work.stride, x[0], x.stride, dw[0], dw.stride,
                              dw[0], dw.stride});
      for (size_t v = 0; v < sums[l].bias.size(); ++v) {
        Vec column{};
        for (int64_t r = 0; r < rows; ++r) column += work.vectors(r)[v];
        sums[l].bias[v] += column;
      }
      multiply({rows, in, out, g[0], g.stride, w[0], w.stride, work[0], work.stride});
      add_adjacency_gradient(layer, n, g, work, x, rows, sums[l].adjacency.data());
      mix<Form::turned>(adjacency, n, work, g, rows, in);
    }
    g.write(p.grad_x, first, rows);
  });

  std::fill(grads + c.graphs[0].grads_at, grads + p.grad_count, 0.0f);
  for (int l = 0; l < c.layer_count; ++l) {
    const GraphLayer& layer = c.layers[l];
    const int64_t in = layer.input.width, out = layer.output.width;
    sums[l].weight.write(as_rows(grads + layer.grads_at, in), 0, out);
    std::memcpy(grads + layer.grads_at + out * in, sums[l].bias.data(), out * sizeof(float));
    float* entry = grads + c.graphs[layer.graph].grads_at;
    for (const Vec lanes : sums[l].adjacency) *entry++ += sum_lanes(lanes);
  }
}

}  // namespace

template <Isa>
void GraphForward::run() const {
  for (int g = 0; g < kGraphs; ++g) project(*this, g);
  std::deque<Matrix> weights;
  for (const GraphLayer& layer : layers_of(chain))
    pack_transposed(layer, weights.emplace_back(layer.input.width + 1, layer.output.width));
  const int64_t parts = count_parts(chain);
  for_each_part(parts, [&](int64_t part) { forward_part(*this, weights, part, parts); });
}

template <Isa>
void GraphBackward::run() const {
  std::deque<Matrix> weights;
  for (const GraphLayer& layer : layers_of(chain)) {
    const int64_t in = layer.input.width, out = layer.output.width;
    weights.emplace_back(out, in).read(as_rows(layer.weight, in), 0, out);
  }
  const int64_t parts = count_parts(chain);
  const Matrix shares(parts - 1, grad_count);
  for_each_part(parts, [&](int64_t part) {
    backward_part(*this, weights, part, parts, part == 0 ? grads : shares[part - 1]);
  });
  for (int64_t part = 0; part + 1 < parts; ++part) {
    for_each_vector(grad_count, [&](int64_t i, auto lanes) {
      store(grads + i, load(grads + i, lanes) + load(shares[part] + i, lanes), lanes);
    });
  }
}

template void GraphForward::run<kIsa>() const;
template void GraphBackward::run<kIsa>() const;

}  // namespace cdk
