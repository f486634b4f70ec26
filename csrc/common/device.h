// What differs when an op.cpp is compiled for the CUDA library instead of the CPU one. With
// CDK_EMULATED as well, the CUDA kernels run on host threads over CPU tensors, for the tests.
#pragma once

#include <torch/csrc/stable/library.h>
#include <torch/csrc/stable/ops.h>
#include <torch/csrc/stable/tensor.h>

#include "common/runtime.h"

#ifndef CDK_CUDA
#define CDK_SCHEMAS(m) STABLE_TORCH_LIBRARY_FRAGMENT(cdkernels_cpu, m)
#define CDK_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(cdkernels_cpu, CPU, m)
#else
#define CDK_SCHEMAS(m) STABLE_TORCH_LIBRARY_FRAGMENT(cdkernels_cuda, m)
#ifdef CDK_EMULATED
#define CDK_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(cdkernels_cuda, CPU, m)
#else
#define CDK_KERNELS(m) STABLE_TORCH_LIBRARY_IMPL(cdkernels_cuda, CUDA, m)
#include <torch/csrc/stable/accelerator.h>
#endif
#endif

namespace cdk {

#ifdef CDK_CUDA
constexpr bool kOnGpu = true;
#else
constexpr bool kOnGpu = false;
#endif

#if defined(CDK_CUDA) && !defined(CDK_EMULATED)

// Makes a tensor's device the current one, and launches on that device's current stream.
class DeviceScope {
 public:
  explicit DeviceScope(const torch::stable::Tensor& t) : guard_(t.get_device_index()) {
    TORCH_ERROR_CODE_CHECK(aoti_torch_get_current_cuda_stream(t.get_device_index(), &stream_));
  }

  static void check(const torch::stable::Tensor& t, const char* name) {
    const auto current = torch::stable::accelerator::getCurrentDeviceIndex();
    STD_TORCH_CHECK(t.is_cuda() && t.get_device_index() == current, name,
                    ": expected a tensor on cuda:", current);
  }

  template <class Params>
  void launch(const Params& params) const {
    params.run_on(stream_);
  }

 private:
  torch::stable::accelerator::DeviceGuard guard_;
  void* stream_ = nullptr;
};

#else

struct DeviceScope {
  explicit DeviceScope(const torch::stable::Tensor&) {}

  static void check(const torch::stable::Tensor& t, const char* name) {
    STD_TORCH_CHECK(t.is_cpu(), name, ": expected a CPU tensor");
  }

  template <class Params>
  void launch(const Params& params) const {
    if constexpr (kOnGpu) {
      params.run_on(nullptr);
    } else {
      dispatch(params);
    }
  }
};

#endif

}  // namespace cdk
