// Moves the averages of a batch's weights. It is the same for every rule.
#pragma once

#include "cuda/kernels/elementwise.cuh"
#include "kernel/average.h"

namespace fusedopt::cuda {

// From the last tile to the first, to start on the weights that the rule left in L2.
template <class Variant>
__global__ void __launch_bounds__(kElementwiseThreads, min_blocks<Variant>(kElementwiseThreads))
    average_kernel(Workspace workspace, Batch batch) {
  await_earlier_kernels();
  const uint32_t block = gridDim.x - 1 - blockIdx.x;
  const Place place = locate(workspace.table, batch, block / kBlocksPerTile);
  const float gain = workspace.average_gains[place.row];
  if (gain == 0) return;
  const Row& row = workspace.table.rows[place.row];
  const Averager<Variant> averager(row, workspace.table.dims, gain);
  const int64_t first = place.first + block % kBlocksPerTile * kBlockSpan;
  const int count = int(min(row.length - first, int64_t{kBlockSpan}));
  using Runs = Shape<kElementwiseThreads, 4>;
  if constexpr (Variant::kDense) {
    if (count == kBlockSpan && all_aligned(row.param, row.extra, row.average)) {
      return averager.pass(Window<Runs, true>{first, count});
    }
  }
  averager.pass(Window<Runs, false>{first, count});
}

}  // namespace fusedopt::cuda
