// An element-wise rule, such as Adam, over every row of a batch.
//
// Each thread loads one pack of each array, computes, stores and ends. The hardware starts blocks
// in order as others retire, which balances the load and keeps DRAM's accesses close together.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/tiles.cuh"
#include "kernel/passes.h"

namespace fusedopt::cuda {

// Registers come free only when a block's last warp ends, so small blocks keep more loads going.
constexpr int kElementwiseThreads = 128;
constexpr int kBlocksPerTile = kTileThreads / kElementwiseThreads;

template <class Rule, class Variant>
__global__ void __launch_bounds__(kElementwiseThreads, min_blocks<Variant>(kElementwiseThreads))
    elementwise_kernel(Workspace workspace, Batch batch) {
  // Longer runs would have each access of the widest array fill only half of its sectors.
  constexpr int kRun = Variant::kOnlyNarrow || Variant::kCoded ? 8 : 4;
  await_earlier_kernels();
  const bool skip = *workspace.skip;
  Place place = locate(workspace.table, batch, blockIdx.x / kBlocksPerTile);
  if (skip) return;
  place.first += blockIdx.x % kBlocksPerTile * (kTileSize / kBlocksPerTile);
  visit_window<Rule, Variant, Shape<kElementwiseThreads, kRun>>(
      workspace, place, [](const auto& row, auto window) { update_pass(row, window); });
}

template <class Rule, class Variant>
void launch_elementwise(const Launcher& launch, const Workspace& workspace, const Batch& batch) {
  launch(elementwise_kernel<Rule, Variant>, batch.tile_count * kBlocksPerTile, kElementwiseThreads,
         workspace, batch);
}

}  // namespace fusedopt::cuda
