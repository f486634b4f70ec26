#include "common/runtime.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include <atomic>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace cdk {
namespace {

Isa best_isa() {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::portable;
  const bool avx512 = __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vnni");
  return avx512 ? Isa::avx512 : Isa::avx2;
#else
  return Isa::portable;
#endif
}

std::atomic<Isa> isa{best_isa()};

int64_t best_instruction_set() { return static_cast<int64_t>(best_isa()); }

int64_t get_instruction_set() { return static_cast<int64_t>(active_isa()); }

void set_instruction_set(int64_t index) {
  STD_TORCH_CHECK(0 <= index && index <= best_instruction_set(),
                  "expected an instruction set in 0..", best_instruction_set(), ", got ", index);
  isa = static_cast<Isa>(index);
}

}  // namespace

Isa active_isa() { return isa.load(std::memory_order_relaxed); }

int64_t thread_count() { return torch::stable::get_num_threads(); }

void run_on_pool(int64_t count, int64_t grain, void (*body)(int64_t, int64_t, void*),
                 void* context) {
  if (count > grain) {
    torch::stable::parallel_for(0, count, grain,
                                [=](int64_t begin, int64_t end) { body(begin, end, context); });
  } else if (count > 0) {
    body(0, count, context);
  }
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < static_cast<int64_t>(2 * kHugePage)) return;
  const auto address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t begin = (address + kHugePage - 1) & ~(kHugePage - 1);
  const uintptr_t end = (address + bytes) & ~(kHugePage - 1);
  // Only advice: where the system refuses it, the buffer keeps its small pages.
  madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

STABLE_TORCH_LIBRARY_FRAGMENT(cdkernels_cpu, m) {
  m.def("best_instruction_set() -> int");
  m.def("get_instruction_set() -> int");
  m.def("set_instruction_set(int index) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cdkernels_cpu, CompositeExplicitAutograd, m) {
  m.impl("best_instruction_set", TORCH_BOX(&best_instruction_set));
  m.impl("get_instruction_set", TORCH_BOX(&get_instruction_set));
  m.impl("set_instruction_set", TORCH_BOX(&set_instruction_set));
}

}  // namespace cdk
