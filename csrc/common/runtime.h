// What a kernel may ask of its host. No torch header is included, so kernels compile in a second.
#pragma once

#include <cstdint>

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

// Asks Linux to back a large, still untouched buffer with 2 MiB pages. Faulting it in 4 KiB at a
// time costs more than the kernels that fill it.
void prefer_huge_pages(void* data, int64_t bytes);

}  // namespace cdk
