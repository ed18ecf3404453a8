// Fetches the update's table from pinned host memory, and zeroes what lies after it.
//
// Gradients move between updates, so the table travels every time. As kernel arguments it would
// need more launches for more tensors, and a memcpy would cost two hand-overs with the copy engine.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/staging.h"

namespace fusedopt::cuda {

constexpr int kUploadThreads = 256;

// Volatile loads: the buffer has held other tables, which a cache may remember.
__global__ void __launch_bounds__(kUploadThreads)
    upload_kernel(const uint4* source, uint4* target, uint32_t count, uint32_t zeros_end,
                  volatile uint32_t* unread_flags) {
  constexpr uint32_t kStride = kUploadBlocks * kUploadThreads;
  const uint32_t thread = blockIdx.x * kUploadThreads + threadIdx.x;
  uint32_t i = thread;
  // The source depends on no kernel, so the first trip over PCIe overlaps the one before.
  const uint4 first = i < count ? __ldcv(source + i) : uint4{};
  await_earlier_kernels();
  if (i < count) target[i] = first;
  while ((i += kStride) < count) target[i] = __ldcv(source + i);
  for (i = count + thread; i < zeros_end; i += kStride) target[i] = uint4{};
  __syncthreads();
  if (threadIdx.x == 0) unread_flags[blockIdx.x] = 0;
}

}  // namespace fusedopt::cuda
