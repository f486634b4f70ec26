// A block takes a tile of one row's channels and positions. Its threads make the tile's draws, four
// each, turn them into multipliers in place, and then stream the tile in the order of memory.
#include "common/gpu.h"
#include "dropout/params.h"

namespace cdk {
namespace {

constexpr int kMaxChannels = 4 * kThreads;

struct Tiling {
  GuidedDropout op;
  int channels, positions;  // of a tile; channels is a multiple of 4
  unsigned channel_tiles, position_tiles;
};

__device__ float keep_probability(const GuidedDropout& p, float score) {
  if (p.mask == Mask::sign) return score > 0;
  if (p.mask == Mask::none) return 1;
  const float small = expf(-fabsf(score / p.temperature));
  return (score < 0 ? small : 1) / (1 + small);
}

// C over the expected number of kept units, summed by the whole block in a fixed order.
__device__ float rescaling(const GuidedDropout& p, const float* scores) {
  __shared__ float sums[kThreads];
  float own = 0;
  for (int64_t c = threadIdx.x; c < p.shape.channels; c += kThreads)
    own += keep_probability(p, scores[c]);
  sums[threadIdx.x] = own;
  __syncthreads();
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x < half) sums[threadIdx.x] += sums[threadIdx.x + half];
    __syncthreads();
  }
  return sums[0] > 0 ? p.shape.channels / sums[0] : 1;
}

__device__ float multiplier(const GuidedDropout& p, float score, float u) {
  const float keep = keep_probability(p, score);
  if (p.mask != Mask::draw) return keep;
  if (fabsf(u - keep) > kCloseDraw) return u < keep;
  return u < 1 / (1 + exp(-static_cast<double>(score) / p.temperature));
}

template <Dtype kDtype>
__global__ void __launch_bounds__(kThreads) dropout_kernel(const __grid_constant__ Tiling t) {
  alignas(16) __shared__ float by[kMaxChannels];  // so that four draws are a single store
  const GuidedDropout& p = t.op;
  const int64_t all_channels = p.shape.channels, all_positions = p.shape.positions;
  const unsigned rest = blockIdx.x / t.position_tiles;
  const int64_t row = rest / t.channel_tiles;
  const int64_t first_c = int64_t{rest % t.channel_tiles} * t.channels;
  const int64_t first_s = int64_t{blockIdx.x % t.position_tiles} * t.positions;
  const int channels = min(int64_t{t.channels}, all_channels - first_c);
  const int positions = min(int64_t{t.positions}, all_positions - first_s);

  const int64_t domain = p.domains ? p.domains[row] : p.domain;
  const bool known = 0 <= domain && domain < p.domain_count;
  const float* scores = p.scores + (known ? domain : 0) * all_channels;
  const float scale = !known ? NAN : p.rescale ? rescaling(p, scores) : 1;
  if (p.mask == Mask::draw) {
    if (const int c = 4 * threadIdx.x; c < channels) {
      float u[4];
      draw_uniform(*p.seed, row, (first_c + c) / 4, u);
#pragma unroll
      for (int i = 0; i < 4; ++i) by[c + i] = u[i];
    }
    __syncthreads();
  }
  for (int c = threadIdx.x; c < channels; c += kThreads) {
    const float u = p.mask == Mask::draw ? by[c] : 0;
    by[c] = known ? multiplier(p, scores[first_c + c], u) * scale : scale;
  }
  __syncthreads();

  const bool last = p.shape.channels_last;
  const int inner = last ? channels : positions;
  const int64_t stride = last ? all_channels : all_positions;
  const int64_t origin = row * all_channels * all_positions +
                         (last ? first_s * stride + first_c : first_c * stride + first_s);
  for (int start = threadIdx.x; start < channels * positions; start += 4 * kThreads) {
    float values[4];  // four loads are in flight before the first store
    int64_t at[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      const int i = min(start + k * kThreads, channels * positions - 1), outer = i / inner;
      at[k] = origin + outer * stride + (i - outer * inner);
      values[k] = read(p.x, kDtype, at[k]) * by[last ? i - outer * inner : outer];
    }
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (start + k * kThreads < channels * positions) write(p.out, kDtype, at[k], values[k]);
    }
  }
}

}  // namespace

void GuidedDropout::run_on(void* stream) const {
  if (shape.bytes() == 0) return;
  constexpr int64_t kTile = 8192;
  const int64_t widest = shape.channels_last
                             ? kMaxChannels
                             : std::clamp<int64_t>(kTile / shape.positions, 4, kMaxChannels);
  const int channels = round_up(std::min(shape.channels, widest), 4),
            positions = ceil_div(kTile, channels);
  const Tiling tiling{*this, channels, positions,
                      static_cast<unsigned>(ceil_div(shape.channels, channels)),
                      static_cast<unsigned>(ceil_div(shape.positions, positions))};
  constexpr void (*kKernels[])(Tiling) = {dropout_kernel<Dtype::float32>,
                                          dropout_kernel<Dtype::bfloat16>,
                                          dropout_kernel<Dtype::float16>};
  launch(kKernels[static_cast<int>(shape.dtype)],
         shape.rows * tiling.channel_tiles * tiling.position_tiles, stream, tiling);
}

}  // namespace cdk
