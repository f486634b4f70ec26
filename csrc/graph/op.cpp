#include <vector>

#include "common/checks.h"
#include "graph/params.h"

namespace cdk {
namespace {

using Tensors = std::vector<Tensor>;

Rows rows_of(const Tensor& t, const char* name, const GraphChain& chain, int64_t width) {
  const Dtype dtype = dtype_of(t, name);
  return {dense(t, name, {chain.batch, chain.nodes, width}, scalar_type(dtype)), dtype, width};
}

// The first `first_layers` layers use the first graph. The last layer's output is left unset.
GraphChain chain_of(const Tensor& x, const Tensor& first, const Tensor& second,
                    const Tensors& parameters, int64_t first_layers, bool relu, double dropout,
                    const OptionalTensor& seed, const Tensor& hidden) {
  const int64_t nodes = size_of(x, "x", 3, 1), count = parameters.size() / 2;
  STD_TORCH_CHECK(0 < nodes && nodes <= kMaxNodes, "x: expected 1 to 32 nodes, got ", nodes);
  STD_TORCH_CHECK(parameters.size() % 2 == 0 && 0 < count && count <= kMaxLayers,
                  "expected the weights and biases of 1 to 3 layers, got ", parameters.size());
  STD_TORCH_CHECK(dropout == 0 || seed, "dropout needs a seed");
  GraphChain chain{
      .batch = x.size(0),
      .nodes = static_cast<int>(nodes),
      .layer_count = static_cast<int>(count),
      .relu = relu,
      .dropout = static_cast<float>(dropout),
      .kept_scale = dropout < 1 ? static_cast<float>(1 / (1 - dropout)) : 0,
      .seed = dropout == 0 ? nullptr : longs(*seed, "seed", {}),
  };
  int64_t hidden_width = 0, grads_at = 0;
  for (int l = 0; l + 1 < count; ++l) hidden_width += size_of(parameters[2 * l], "weight", 2, 0);
  float* next = floats(hidden, "hidden", {chain.batch * nodes * hidden_width});
  Rows input = rows_of(x, "x", chain, x.size(2));
  for (int l = 0; l < count; ++l) {
    const int64_t in = input.width, out = size_of(parameters[2 * l], "weight", 2, 0);
    STD_TORCH_CHECK(in > 0 && out > 0, "expected positive widths, got ", in, " and ", out);
    chain.layers[l] = {.input = input,
                       .output = {l + 1 < count ? next : nullptr, Dtype::float32, out},
                       .weight = floats(parameters[2 * l], "weight", {out, in}),
                       .bias = floats(parameters[2 * l + 1], "bias", {out}),
                       .graph = l >= first_layers,
                       .grads_at = grads_at};
    input = chain.layers[l].output;
    if (l + 1 < count) next += chain.batch * nodes * out;
    grads_at += out * (in + 1);
  }
  for (int g = 0; g < kGraphs; ++g) {
    const Tensor& adjacency = g == 0 ? first : second;
    const int64_t n = size_of(adjacency, "adjacency", 2, 0);
    const bool used = g == 0 ? first_layers > 0 : first_layers < count;
    STD_TORCH_CHECK(n > 0 ? nodes % n == 0 : !used, "adjacency: expected a size that divides ",
                    nodes, " nodes, got ", n);
    chain.graphs[g] = {static_cast<int>(n), floats(adjacency, "adjacency", {n, n}), grads_at};
    grads_at += n * n;
  }
  return chain;
}

void graph_forward(Tensor x, Tensor first, Tensor second, OptionalTensor mask, Tensors parameters,
                   int64_t first_layers, bool relu, double dropout, OptionalTensor seed, Tensor out,
                   Tensor hidden, Tensor first_used, Tensor second_used) {
  const DeviceScope device(x);
  GraphChain chain =
      chain_of(x, first, second, parameters, first_layers, relu, dropout, seed, hidden);
  Rows& output = chain.layers[chain.layer_count - 1].output;
  output = rows_of(out, "out", chain, output.width);
  const int64_t m = chain.graphs[0].nodes, n = chain.graphs[1].nodes;
  device.launch(GraphForward{
      .chain = chain,
      .mask = mask ? floats(*mask, "mask", {n, n}) : nullptr,
      .used = {floats(first_used, "first_used", {m, m}),
               floats(second_used, "second_used", {n, n})},
  });
}

void graph_backward(Tensor grad_out, Tensor x, Tensor first, Tensor second, Tensors parameters,
                    int64_t first_layers, bool relu, double dropout, OptionalTensor seed,
                    OptionalTensor out, Tensor hidden, Tensor grad_x, Tensor grads) {
  const DeviceScope device(x);
  GraphChain chain =
      chain_of(x, first, second, parameters, first_layers, relu, dropout, seed, hidden);
  Rows& output = chain.layers[chain.layer_count - 1].output;
  if (relu && chain.layer_count == 1) {
    STD_TORCH_CHECK(out, "a single layer with a ReLU needs its output");
    output = rows_of(*out, "out", chain, output.width);
  }
  const Graph& last = chain.graphs[1];
  const int64_t count = last.grads_at + last.nodes * last.nodes;
  GraphBackward params{
      .chain = chain,
      .grad_out = rows_of(grad_out, "grad_out", chain, output.width),
      .grad_x = rows_of(grad_x, "grad_x", chain, x.size(2)),
      .grads = floats(grads, "grads", {count}),
      .grad_count = count,
  };
  OptionalTensor scratch;
  if (kOnGpu) {
    scratch = torch::stable::new_empty(grads, {params.scratch_size()});
    params.scratch = static_cast<float*>(scratch->data_ptr());
  }
  device.launch(params);
}

}  // namespace

CDK_SCHEMAS(m) {
  m.def(
      "graph_forward(Tensor x, Tensor first, Tensor second, Tensor? mask, Tensor[] parameters, "
      "int first_layers, bool relu, float dropout, Tensor? seed, Tensor(a!) out, "
      "Tensor(b!) hidden, Tensor(c!) first_used, Tensor(d!) second_used) -> ()");
  m.def(
      "graph_backward(Tensor grad_out, Tensor x, Tensor first, Tensor second, Tensor[] parameters, "
      "int first_layers, bool relu, float dropout, Tensor? seed, Tensor? out, Tensor hidden, "
      "Tensor(a!) grad_x, Tensor(b!) grads) -> ()");
}

CDK_KERNELS(m) {
  m.impl("graph_forward", TORCH_BOX(&graph_forward));
  m.impl("graph_backward", TORCH_BOX(&graph_backward));
}

}  // namespace cdk
