// See Note [Folded gate]. Forward reads each pair from memory once and writes three images;
// backward reads five and writes two.
#include <cmath>
#include <vector>

#include "common/simd.h"
#include "idm/params.h"

namespace cdk {
namespace {

using Floats = std::vector<float>;

float dot(const float* a, const float* b, int64_t n) {
  Vec sum{};
  for_each_vector(n,
                  [&](int64_t i, auto lanes) { sum += load(a + i, lanes) * load(b + i, lanes); });
  return sum_lanes(sum);
}

Floats logit_difference(const IdmGate& gate, int64_t hidden) {
  Floats d(hidden);
  for (int64_t j = 0; j < hidden; ++j) d[j] = gate.w3[j] - gate.w3[hidden + j];
  return d;
}

// out = left W, for W [rows, columns]. Threads own columns, so the order of each sum is fixed.
void vector_times_matrix(const float* left, const float* w, int64_t rows, int64_t columns,
                         float* out) {
  parallel_for(ceil_div(columns, kLanes), rows * kLanes, [=](int64_t begin, int64_t end) {
    const int64_t first = begin * kLanes, width = std::min(end * kLanes, columns) - first;
    std::fill_n(out + first, width, 0.0f);
    for_each_block<4>(rows, [=](int64_t row, auto block) {
      for_each_vector(width, [=](int64_t i, auto lanes) {
        Vec sum{};
        for (int64_t r = row; r < row + block; ++r) {
          sum += left[r] * load(w + r * columns + first + i, lanes);
        }
        store(out + first + i, load(out + first + i, lanes) + sum, lanes);
      });
    });
  });
}

// One layer of the rank-one backward: fills both gradients and returns W input + count * bias.
Floats layer_backward(const float* w, const float* bias, const float* left, int64_t rows,
                      const Floats& input, float count, float* grad_w, float* grad_bias) {
  const int64_t columns = input.size();
  Floats output(rows);
  prefer_huge_pages(grad_w, rows * columns * sizeof(float));
  parallel_for(rows, 2 * columns, [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const Vec scale = broadcast(left[r]);
      Vec sum{};
      for_each_vector(columns, [&](int64_t i, auto lanes) {
        const Vec in = load(input.data() + i, lanes);
        sum += in * load(w + r * columns + i, lanes);
        store(grad_w + r * columns + i, scale * in, lanes);
      });
      output[r] = sum_lanes(sum) + count * bias[r];
      grad_bias[r] = count * left[r];
    }
  });
  return output;
}

// The maxima may drop a NaN: the mean beside them carries it into the gate.
template <class T>
void copy_and_pool_planes(const T* x, T* copy, int64_t channels, int64_t positions, float* pooled,
                          bool stream) {
  for (int64_t c = 0; c < channels; ++c, x += positions, copy += positions) {
    Vec sum{}, top = broadcast(-kInfinity);
    for_each_vector(positions, [&](int64_t i, auto lanes) {
      const Vec v = load_ahead(x + i, lanes);
      write(copy + i, v, lanes, stream);
      sum += v;
      top = maximum(top, pad(v, lanes, -kInfinity));
    });
    pooled[c] = sum_lanes(sum) / positions;
    pooled[channels + c] = max_lanes(top);
  }
}

template <class T>
void copy_and_pool_pixels(const T* x, T* copy, int64_t channels, int64_t positions, float* pooled,
                          bool stream) {
  float *sums = pooled, *tops = pooled + channels;
  std::fill_n(sums, channels, 0.0f);
  std::fill_n(tops, channels, -kInfinity);
  for_each_block<4>(positions, [=](int64_t first, auto block) {
    for_each_vector(channels, [=](int64_t c, auto lanes) {
      Vec sum{}, top = load(tops + c, lanes);
      for (int64_t s = 0; s < block; ++s) {
        // The copy goes through the block in the order of memory (Note [Streaming stores]).
        const int64_t at = first * channels + c * block + s * lanes;
        write(copy + at, load_ahead(x + at, lanes), lanes, stream);
        const Vec v = load(x + (first + s) * channels + c, lanes);
        sum += v;
        top = maximum(top, v);
      }
      store(sums + c, load(sums + c, lanes) + sum, lanes);
      store(tops + c, top, lanes);
    });
  });
  for (int64_t c = 0; c < channels; ++c) sums[c] /= positions;
}

template <class T>
void forward(const IdmForward& p) {
  const int64_t pairs = p.shape.rows / 2, c = p.shape.channels, size = p.shape.row_size();
  const Floats d = logit_difference(p.gate, c / 2);
  Floats v(2 * c);
  vector_times_matrix(d.data(), p.gate.w2, c / 2, c, p.u);
  vector_times_matrix(p.u, p.gate.w1, c, 2 * c, v.data());
  const float offset =
      2 * dot(p.u, p.gate.b1, c) + dot(d.data(), p.gate.b2, c / 2) + (p.gate.b3[0] - p.gate.b3[1]);

  const T* x = static_cast<const T*>(p.x);
  T* out = static_cast<T*>(p.out);
  const bool stream = should_stream(out, p.shape);
  const auto pool = p.shape.channels_last ? copy_and_pool_pixels<T> : copy_and_pool_planes<T>;
  balanced_for(pairs, 5 * size, [&](int64_t begin, int64_t end) {
    for (int64_t pair = begin; pair < end; ++pair) {
      float logit = offset;
      for (const int64_t row : {pair, pairs + pair}) {
        float* pooled = p.pooled + row * 2 * c;
        pool(x + row * size, out + row * size, c, p.shape.positions, pooled, stream);
        logit += dot(v.data(), pooled, 2 * c);
      }
      // The unfolded layers turn an infinite input into NaN, which loss scalers rely on.
      if (std::isinf(logit)) logit = kNan;
      const float lam_s = p.lam[2 * pair] = 1 / (1 + std::exp(-logit));
      const float lam_t = p.lam[2 * pair + 1] = 1 / (1 + std::exp(logit));

      const T *source = x + pair * size, *target = source + pairs * size;
      T* mixed = out + (2 * pairs + pair) * size;
      for_each_vector(size, [=](int64_t i, auto lanes) {
        write(mixed + i, lam_s * load(source + i, lanes) + lam_t * load(target + i, lanes), lanes,
              stream);
      });
    }
    finish_streaming();
  });
}

// Writes grad_x for `count` elements of one pair, and returns <grad_mixed, source - target>.
template <class T, bool kGradX>
float unmix(const IdmBackward& p, int64_t pair, int64_t first, int64_t count) {
  const int64_t half = p.shape.rows / 2 * p.shape.row_size();
  const int64_t start = pair * p.shape.row_size() + first;
  const T* x = static_cast<const T*>(p.x) + start;
  const T* grad = static_cast<const T*>(p.grad_out) + start;
  T* grad_x = kGradX ? static_cast<T*>(p.grad_x) + start : nullptr;
  const float lam_s = p.lam[2 * pair], lam_t = p.lam[2 * pair + 1];
  const bool stream = should_stream(p.grad_x, p.shape);
  Vec sum{};
  constexpr int64_t kRun = 128 / sizeof(T);  // whole lines of one output, then of the other
  for (int64_t at = 0; at < count; at += kRun) {
    const auto add_mixed = [&](int64_t to, float lam) {
      for_each_vector(std::min(kRun, count - at), [&](int64_t i, auto lanes) {
        const Vec mixed = load(grad + 2 * half + at + i, lanes);
        write(grad_x + to + i, load_ahead(grad + to + i, lanes) + lam * mixed, lanes, stream);
      });
    };
    for_each_vector(std::min(kRun, count - at), [&](int64_t i, auto lanes) {
      sum += load_ahead(grad + 2 * half + at + i, lanes) *
             (load_ahead(x + at + i, lanes) - load_ahead(x + half + at + i, lanes));
    });
    if constexpr (kGradX) {
      add_mixed(at, lam_s);
      add_mixed(half + at, lam_t);
    }
  }
  return sum_lanes(sum);
}

template <class T>
void backward(const IdmBackward& p) {
  constexpr int64_t kChunk = 8192;  // short enough for a float32 running sum
  const int64_t pairs = p.shape.rows / 2, c = p.shape.channels, size = p.shape.row_size();
  const int64_t chunks = ceil_div(size, kChunk);
  Floats partial(pairs * chunks);
  const auto kernel = p.grad_x ? unmix<T, true> : unmix<T, false>;
  balanced_for(pairs * chunks, 7 * std::min(size, kChunk), [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const int64_t first = i % chunks * kChunk;
      partial[i] = kernel(p, i / chunks, first, std::min(kChunk, size - first));
    }
    finish_streaming();
  });

  Floats weighted(2 * c);  // P
  double total = 0;        // G
  for (int64_t pair = 0; pair < pairs; ++pair) {
    double difference = p.grad_lam[2 * pair] - p.grad_lam[2 * pair + 1];
    for (int64_t i = 0; i < chunks; ++i) difference += partial[pair * chunks + i];
    const float grad_logit = difference * p.lam[2 * pair] * p.lam[2 * pair + 1];
    const float *source = p.pooled + pair * 2 * c, *target = source + pairs * 2 * c;
    for (int64_t j = 0; j < 2 * c; ++j) weighted[j] += grad_logit * (source[j] + target[j]);
    total += grad_logit;
  }

  const IdmGate &gate = p.gate, &grad = p.grad_gate;
  const Floats d = logit_difference(gate, c / 2);
  const Floats e = layer_backward(gate.w1, gate.b1, p.u, c, weighted, 2 * total, grad.w1, grad.b1);
  const Floats h = layer_backward(gate.w2, gate.b2, d.data(), c / 2, e, total, grad.w2, grad.b2);
  for (int64_t j = 0; j < c / 2; ++j) grad.w3[c / 2 + j] = -(grad.w3[j] = h[j]);
  grad.b3[1] = -(grad.b3[0] = total);
}

}  // namespace

template <Isa>
void IdmForward::run() const {
  with_dtype(shape.dtype, [&]<class T>(T) { forward<T>(*this); });
}

template <Isa>
void IdmBackward::run() const {
  with_dtype(shape.dtype, [&]<class T>(T) { backward<T>(*this); });
}

template void IdmForward::run<kIsa>() const;
template void IdmBackward::run<kIsa>() const;

}  // namespace cdk
