// Note [Graph chain]
// One op runs up to three layers Y = A (X W' + b) over a batch of faces. A face has `nodes` rows,
// and a layer whose adjacency has n nodes mixes each run of n rows. Faces are independent, so a
// worker takes some through the whole chain. ReLU and dropout may follow the first layer.
//
// Backward needs only each layer's input. With G the gradient of Y and T = G W:
//   dX = A' T,   dA = sum of T X' + (G b) 1',   dW = (A' G)' X,   db = the column sums of A' G.
// The reference multiplies G (X W') for dA, which turns one infinite value into inf - inf. So an
// infinite term of dA becomes NaN here too.
// No dropout mask is stored. Forward leaves +0 where the ReLU shut a unit and -0 where dropout
// did, so backward tells the two apart and a NaN gradient spreads as in the reference.
#pragma once

#include "common/runtime.h"

namespace cdk {

constexpr int kMaxNodes = 32, kMaxLayers = 3, kGraphs = 2;

// A dense [batch * nodes, width] matrix.
struct Rows {
  void* data;
  Dtype dtype;
  int64_t width;
};

struct Graph {
  int nodes;  // 0 for an absent second graph
  const float* adjacency;
  int64_t grads_at;
};

struct GraphLayer {
  Rows input, output;
  const float *weight, *bias;
  int graph;
  int64_t grads_at;  // the weight's place in the flat gradient; the bias follows it
};

struct GraphChain {
  int64_t batch;
  int nodes, layer_count;
  GraphLayer layers[kMaxLayers];
  Graph graphs[kGraphs];
  bool relu;
  float dropout, kept_scale;
  const int64_t* seed;  // null without dropout
};

struct GraphForward {
  GraphChain chain;
  // With a mask, which multiplies the second graph, both are clamped at 0 and their rows scaled to
  // sum to 1. A row with nothing left becomes the identity's.
  const float* mask;
  float* used[kGraphs];  // receives the adjacency matrices that the layers use

  template <Isa>
  void run() const;
  void run_on(void* stream) const;
};

struct GraphBackward {
  GraphChain chain;
  Rows grad_out, grad_x;
  float* grads;  // each layer's weight and bias, then each adjacency
  int64_t grad_count;
  float* scratch;  // for the GPU

  // Per layer: the gradient of its output, A' G, and each row's share of dA.
  int64_t scratch_size() const {
    int64_t width = 0;
    for (int l = 0; l < chain.layer_count; ++l)
      width += 2 * chain.layers[l].output.width + chain.graphs[chain.layers[l].graph].nodes;
    return chain.batch * chain.nodes * width;
  }

  template <Isa>
  void run() const;
  void run_on(void* stream) const;
};

}  // namespace cdk
