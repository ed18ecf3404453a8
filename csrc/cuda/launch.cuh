// Launches kernels in order on one stream.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/target.h"
#include "cuda/device.h"

namespace fusedopt::cuda {

// The first statement of every kernel that touches device memory. From sm_90 on, the next kernel's
// blocks are scheduled while this one drains, which hides most of the gap between launches; they
// wait here until everything before them in the stream has finished.
FUSEDOPT_INLINE void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

template <class T>
struct Exactly {
  using Type = T;
};

struct Launcher {
  cudaStream_t stream;
  bool overlap;  // Only for code that was compiled with the wait above.

  template <class... Param>
  void operator()(void (*kernel)(Param...), uint32_t blocks, int threads,
                  typename Exactly<Param>::Type... argument) const {
    if (blocks == 0) return;
    void* arguments[] = {&argument...};
    const void* function = reinterpret_cast<const void*>(kernel);
    if (!overlap) return check(cudaLaunchKernel(function, blocks, threads, arguments, 0, stream));
    cudaLaunchAttribute attribute{};
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config{blocks, threads, 0, stream, &attribute, 1};
    check(cudaLaunchKernelExC(&config, function, arguments));
  }

  // Starts all blocks together, whatever other streams are running, so they may wait for each
  // other. Returns false if this process has too small a share of the GPU for that, as under MPS.
  template <class... Param>
  bool cooperative(void (*kernel)(Param...), uint32_t blocks, int threads, size_t shared_bytes,
                   typename Exactly<Param>::Type... argument) const {
    void* arguments[] = {&argument...};
    const cudaError_t status = cudaLaunchCooperativeKernel(
        reinterpret_cast<const void*>(kernel), blocks, threads, arguments, shared_bytes, stream);
    if (status != cudaErrorCooperativeLaunchTooLarge) check(status);
    return status == cudaSuccess;
  }
};

constexpr uint32_t blocks_for(uint32_t items, uint32_t per_block) {
  return (items + per_block - 1) / per_block;
}

}  // namespace fusedopt::cuda
