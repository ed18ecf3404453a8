// Divides each float32 matrix of a batch by its norm, and rounds the result to fp16.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

namespace fusedopt::cuda {

constexpr int kNormalizeThreads = 128, kQuadsPerThread = 2;
constexpr int kQuadsPerBlock = kNormalizeThreads * kQuadsPerThread;

struct alignas(8) HalfQuad {
  __half2 low, high;
};

// From the last block to the first, to start on the elements that taking the norms left in L2.
__global__ void __launch_bounds__(kNormalizeThreads)
    normalize_kernel(const float4* __restrict__ source, const float* __restrict__ norms,
                     HalfQuad* __restrict__ target, int64_t quads_each, uint32_t blocks_each,
                     float least_norm, float new_norm) {
  const uint32_t block = gridDim.x - 1 - blockIdx.x, matrix = block / blocks_each;
  const int64_t first = int64_t{block % blocks_each} * kQuadsPerBlock + threadIdx.x;
  source += matrix * quads_each;
  target += matrix * quads_each;
  float4 quads[kQuadsPerThread];
#pragma unroll
  for (int i = 0; i < kQuadsPerThread; ++i) {
    const int64_t at = first + i * kNormalizeThreads;
    quads[i] = at < quads_each ? source[at] : float4{};
  }
  const float norm = norms[matrix];
  const float scale = new_norm / (norm < least_norm ? least_norm : norm);  // A NaN stays one.
#pragma unroll
  for (int i = 0; i < kQuadsPerThread; ++i) {
    const int64_t at = first + i * kNormalizeThreads;
    if (at >= quads_each) return;
    const float4 q = quads[i];
    target[at] = {__floats2half2_rn(q.x * scale, q.y * scale),
                  __floats2half2_rn(q.z * scale, q.w * scale)};
  }
}

}  // namespace fusedopt::cuda
