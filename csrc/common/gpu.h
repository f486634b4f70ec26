// What the CUDA kernels share. They include no torch header and use no warp intrinsic, so the tests
// can run the same sources on host threads (tests/support/gpu/cuda_host/shim.h).
#pragma once

#ifndef CDK_EMULATED
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>
#endif

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "common/runtime.h"

namespace cdk {

constexpr int kThreads = 256;

// Kernels take one parameter struct, as `const __grid_constant__`, and a one-dimensional grid.
template <class Params>
void launch(void (*kernel)(Params), int64_t blocks, void* stream, Params params) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) throw std::length_error("expected a tensor that fits in 2^31 blocks");
#ifdef CDK_EMULATED
  run_on_host_threads(blocks, kThreads, [&] { kernel(params); });
#else
  void* arguments[] = {&params};
  const cudaError_t status =
      cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(kThreads),
                       arguments, 0, static_cast<cudaStream_t>(stream));
  if (status != cudaSuccess)
    throw std::runtime_error(std::string("CUDA launch failed: ") + cudaGetErrorString(status));
#endif
}

__device__ inline float read(const void* data, Dtype dtype, int64_t at) {
  if (dtype == Dtype::float32) return static_cast<const float*>(data)[at];
  if (dtype == Dtype::float16) return __half2float(static_cast<const __half*>(data)[at]);
  return __bfloat162float(static_cast<const __nv_bfloat16*>(data)[at]);
}

__device__ inline void write(void* data, Dtype dtype, int64_t at, float value) {
  if (dtype == Dtype::float32) {
    static_cast<float*>(data)[at] = value;
  } else if (dtype == Dtype::float16) {
    static_cast<__half*>(data)[at] = __float2half_rn(value);
  } else {
    static_cast<__nv_bfloat16*>(data)[at] = __float2bfloat16_rn(value);
  }
}

// The draws of units 4 * quad to 4 * quad + 3 of a row. See Note [Philox draws].
__device__ inline void draw_uniform(uint64_t seed, uint64_t row, uint32_t quad, float (&u)[4]) {
  uint32_t w[4] = {quad, static_cast<uint32_t>(row), static_cast<uint32_t>(row >> 32), 0};
#pragma unroll
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = w[0] * uint64_t{0xD2511F53}, second = w[2] * uint64_t{0xCD9E8D57};
    w[0] = (second >> 32) ^ w[1] ^ (seed + round * 0x9E3779B9u);
    w[1] = second;
    w[2] = (first >> 32) ^ w[3] ^ ((seed >> 32) + round * 0xBB67AE85u);
    w[3] = first;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) u[i] = ((w[i] >> 9) + 0.5f) * 0x1p-23f;
}

}  // namespace cdk
