// Completes symmetric matrices of 16-bit elements, of which each band of rows is known from the
// diagonal on. A block takes one patch through shared memory, so that it reads and writes rows.
#pragma once

#include <cstdint>

namespace fusedopt::cuda {

constexpr int kPatchSide = 64, kReflectThreads = 256;

// If there is a `copy`, it receives the known part.
__global__ void __launch_bounds__(kReflectThreads)
    reflect_kernel(uint16_t* squares, uint16_t* copy, int side, int band, uint32_t patches_across) {
  constexpr int kRun = 8, kRunsAcross = kPatchSide / kRun;
  constexpr int kRowsAtOnce = kReflectThreads / kRunsAcross, kRounds = kPatchSide / kRowsAtOnce;
  struct alignas(16) Run {
    uint16_t elements[kRun];
  };
  // Rows are an odd number of banks apart.
  __shared__ alignas(4) uint16_t patch[kPatchSide][kPatchSide + 2];

  const uint32_t strip = blockIdx.x / patches_across, matrix = strip / patches_across;
  const int top = strip % patches_across * kPatchSide;
  const int left = blockIdx.x % patches_across * kPatchSide;
  const int band_top = top / band * band;
  const bool has_image = left >= band_top + band;
  if (left < band_top || !(has_image || copy)) return;
  const int down = threadIdx.x / kRunsAcross, across = threadIdx.x % kRunsAcross * kRun;
  const auto offset = [&](int row, int column) {
    return (int64_t{matrix} * side + row) * side + column;
  };

  uint4 runs[kRounds];
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = top + down + i * kRowsAtOnce, column = left + across;
    const bool exists = row < side && column < side;
    runs[i] = exists ? *reinterpret_cast<const uint4*>(squares + offset(row, column)) : uint4{};
  }
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int row = top + down + i * kRowsAtOnce, column = left + across;
    if (copy && row < side && column < side) {
      *reinterpret_cast<uint4*>(copy + offset(row, column)) = runs[i];
    }
    auto* const words = reinterpret_cast<uint32_t*>(&patch[row - top][across]);
    words[0] = runs[i].x, words[1] = runs[i].y, words[2] = runs[i].z, words[3] = runs[i].w;
  }
  if (!has_image) return;
  __syncthreads();
#pragma unroll
  for (int i = 0; i < kRounds; ++i) {
    const int column = down + i * kRowsAtOnce;
    if (left + column >= side) return;
    Run run;
#pragma unroll
    for (int row = 0; row < kRun; ++row) run.elements[row] = patch[across + row][column];
    *reinterpret_cast<Run*>(squares + offset(left + column, top + across)) = run;
  }
}

}  // namespace fusedopt::cuda
