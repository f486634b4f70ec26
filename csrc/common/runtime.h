// What a kernel may ask of its host. No torch header is included, so kernels compile in a second.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace cdk {

enum class Dtype { float32, bfloat16, float16 };

enum class Activation { none, relu, relu6, leaky_relu, prelu, silu, hardswish, gelu };

constexpr bool has_slopes(Activation activation) {
  return activation == Activation::leaky_relu || activation == Activation::prelu;
}

struct BFloat16 {
  uint16_t bits;
};
struct Half {
  uint16_t bits;
};

// Calls f with a value of the element type that `dtype` names.
template <class F>
void with_dtype(Dtype dtype, const F& f) {
  switch (dtype) {
    case Dtype::float32:
      return f(float{});
    case Dtype::bfloat16:
      return f(BFloat16{});
    case Dtype::float16:
      return f(Half{});
  }
}

// A dense [rows, channels, positions] tensor. With channels_last, memory holds it as
// [rows, positions, channels].
struct MapShape {
  int64_t rows, channels, positions;
  bool channels_last;
  Dtype dtype;

  int64_t row_size() const { return channels * positions; }
  int64_t bytes() const { return rows * row_size() * (dtype == Dtype::float32 ? 4 : 2); }
};

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Note [Instruction sets]
// Each cpu.cpp and *.simd.cpp is compiled once per instruction set, with CDK_ISA naming it. An op's
// parameter struct declares `template <Isa> void run() const`, each compilation instantiates its
// own, and dispatch() picks one per call.
enum class Isa { portable, avx2, avx512 };

Isa best_isa();
Isa active_isa();
// Whether the avx512 build can multiply bytes, and fuse its 16-bit products with their sums.
bool has_vnni();
// Whether there are Intel's matrix units, and Linux lets this process use them.
bool has_amx();
// Whether a non-temporal prefetch still fills the second-level cache, as AMD's does. Intel's fills
// only the first, which is too small to hold what is requested well ahead.
bool can_spare_last_cache();
// Returns false, and changes nothing, unless this processor runs that instruction set.
bool set_active_isa(int64_t index);

template <class Params>
void dispatch(const Params& params) {
#ifdef __x86_64__
  if (active_isa() == Isa::avx512) return params.template run<Isa::avx512>();
  if (active_isa() == Isa::avx2) return params.template run<Isa::avx2>();
#endif
  params.template run<Isa::portable>();
}

int64_t thread_count();

void run_on_pool(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                 void* context);

// Calls f(begin, end) over [0, count) on the host's threads. `cost` is the number of elements
// that one item touches; small jobs stay on the calling thread. Validate first: torch 2.11 drops
// the message of an error thrown in here.
template <class F>
void parallel_for(int64_t count, int64_t cost, const F& f) {
  constexpr int64_t kElementsPerThread = 32768;
  run_on_pool(
      count, ceil_div(kElementsPerThread, cost > 0 ? cost : 1),
      [](int64_t begin, int64_t end, void* body) { (*static_cast<const F*>(body))(begin, end); },
      const_cast<F*>(&f));
}

// Like parallel_for, where it does not matter which thread takes an item. Two threads start at the
// two ends of one run, so the faster takes more, and they meet in one page at most.
template <class F>
void balanced_for(int64_t count, int64_t cost, const F& f) {
  constexpr int64_t kElementsPerPiece = 1 << 19;
  const int64_t size = ceil_div(kElementsPerPiece, std::max<int64_t>(cost, 1));
  const int64_t pieces = ceil_div(count, size), threads = thread_count();
  if (pieces < 4 * threads) return parallel_for(count, cost, f);
  std::vector<std::atomic<int64_t>> taken(ceil_div(threads, 2));
  parallel_for(threads, kElementsPerPiece, [&](int64_t begin, int64_t end) {
    for (int64_t thread = begin; thread < end; ++thread) {
      const int64_t leader = thread - thread % 2, first = pieces * leader / threads;
      const int64_t last = pieces * std::min(leader + 2, threads) / threads;
      for (int64_t done = 0; taken[thread / 2]++ < last - first; ++done) {
        const int64_t piece = thread == leader ? first + done : last - 1 - done;
        f(piece * size, std::min(count, (piece + 1) * size));
      }
    }
  });
}

// Asks Linux to back a large, still untouched buffer with 2 MiB pages. Faulting it in 4 KiB at a
// time costs more than the kernels that fill it.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace cdk
