// Enough of CUDA to run the .cu sources on the host: a real thread for each thread of a block, and
// a barrier for __syncthreads. Blocks run one after another, so `static` serves as shared memory.
#pragma once

#include <pthread.h>

#include <torch/headeronly/util/BFloat16.h>
#include <torch/headeronly/util/Half.h>
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <thread>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __shared__ static
#define __grid_constant__
#define __launch_bounds__(threads)

using std::min;
using __half = c10::Half;
using __nv_bfloat16 = c10::BFloat16;

inline float __half2float(__half x) { return x; }
inline float __bfloat162float(__nv_bfloat16 x) { return x; }
inline __half __float2half_rn(float x) { return x; }
inline __nv_bfloat16 __float2bfloat16_rn(float x) { return x; }
inline uint32_t __float_as_uint(float x) { return std::bit_cast<uint32_t>(x); }

struct Index {
  unsigned x;
};
inline thread_local Index threadIdx, blockIdx;
inline pthread_barrier_t block_barrier;

inline void __syncthreads() { pthread_barrier_wait(&block_barrier); }

template <class F>
void run_on_host_threads(unsigned blocks, unsigned threads, const F& kernel) {
  pthread_barrier_init(&block_barrier, nullptr, threads);
  std::vector<std::jthread> block;
  for (unsigned thread = 0; thread < threads; ++thread) {
    block.emplace_back([=, &kernel] {
      // Last block first, so that nothing can rely on their order.
      for (unsigned index = blocks; index-- > 0; __syncthreads()) {
        threadIdx = {thread};
        blockIdx = {index};
        kernel();
      }
    });
  }
  block.clear();
  pthread_barrier_destroy(&block_barrier);
}
