// The host of the torch ops: torch's thread pool, and ops that choose the instruction set.
#include "common/runtime.h"

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

namespace cdk {
namespace {

int64_t best_instruction_set() { return static_cast<int64_t>(best_isa()); }

int64_t get_instruction_set() { return static_cast<int64_t>(active_isa()); }

void set_instruction_set(int64_t index) {
  STD_TORCH_CHECK(set_active_isa(index), "expected an instruction set in 0..",
                  best_instruction_set(), ", got ", index);
}

}  // namespace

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

STABLE_TORCH_LIBRARY_FRAGMENT(cdkernels_cpu, m) {
  m.def("best_instruction_set() -> int");
  m.def("has_amx() -> bool");
  m.def("get_instruction_set() -> int");
  m.def("set_instruction_set(int index) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(cdkernels_cpu, CompositeExplicitAutograd, m) {
  m.impl("best_instruction_set", TORCH_BOX(&best_instruction_set));
  m.impl("has_amx", TORCH_BOX(&has_amx));
  m.impl("get_instruction_set", TORCH_BOX(&get_instruction_set));
  m.impl("set_instruction_set", TORCH_BOX(&set_instruction_set));
}

}  // namespace cdk
