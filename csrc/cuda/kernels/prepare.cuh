// One thread per row advances its count and derives its coefficients.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/workspace.h"
#include "kernel/average.h"
#include "kernel/coefficients.h"

namespace fusedopt::cuda {

// For kernels with a thread per row. Small blocks spread their scattered loads and their float64
// arithmetic over many multiprocessors.
constexpr int kRowThreads = 32;

template <class Rule>
__global__ void __launch_bounds__(kRowThreads)
    prepare_kernel(Workspace workspace, uint32_t rows, Control control) {
  await_earlier_kernels();
  const uint32_t r = blockIdx.x * kRowThreads + threadIdx.x;
  if (r >= rows) return;
  const bool is_skipped = prepare_row<Rule>(workspace.table, r, control, workspace.coefficients[r]);
  if (workspace.average_gains) {
    workspace.average_gains[r] = average_gain(workspace.table, r, is_skipped);
  }
}

}  // namespace fusedopt::cuda
