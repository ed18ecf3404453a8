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
constexpr int kBlockSpan = kTileSize / kBlocksPerTile;

// With 8-bit moments a thread computes for so long that too few loads are in flight. So each block
// has L2 fetch what a later one will read: about as many blocks on as there are multiprocessors.
template <class Operands>
FUSEDOPT_INLINE void prefetch_for_later_block(const Operands& row, int64_t first, int64_t length) {
  constexpr int kBlocksAhead = 128;
  first += kBlocksAhead * kBlockSpan;
  // State from the host is there only as far as the launch goes.
  if (first + kBlockSpan > length || blockIdx.x + kBlocksAhead >= gridDim.x) return;
  const int64_t element = first + threadIdx.x * kLanes;
  const auto fetch = [&](const Array& a) { prefetch_to_l2(a.data, element, size_of(a.dtype)); };
  fetch(row.param);
  fetch(row.grad);
  if (row.layout.weights != Weights::kPlain) fetch(row.extra);
  fetch({row.moments[0], DType::kUInt8});
  if constexpr (Operands::kMoments > 1) fetch({row.moments[1], DType::kUInt8});
  if (threadIdx.x == 0) {
    prefetch_to_l2(row.moments[kHeaderArray], first / kBlockElements, sizeof(BlockHeader));
  }
}

template <class Rule, class Variant>
__global__ void __launch_bounds__(kElementwiseThreads, min_blocks<Variant>(kElementwiseThreads))
    elementwise_kernel(Workspace workspace, Batch batch) {
  // Longer runs would have each access of the widest array fill only half of its sectors.
  constexpr int kRun = Variant::kOnlyNarrow || Variant::kCoded ? 8 : 4;
  await_earlier_kernels();
  Place place = locate(workspace.table, batch, blockIdx.x / kBlocksPerTile);
  place.first += blockIdx.x % kBlocksPerTile * kBlockSpan;
  const int64_t length = workspace.table.rows[place.row].length;
  visit_window<Rule, Variant, Shape<kElementwiseThreads, kRun>>(
      workspace, place, [&](const auto& row, auto window) {
        if constexpr (Variant::kCoded && Variant::kFixed) {
          prefetch_for_later_block(row, place.first, length);
        }
        elementwise_pass(row, window);
      });
}

template <class Rule, class Variant>
void launch_elementwise(const Launcher& launch, const Workspace& workspace, const Batch& batch) {
  launch(elementwise_kernel<Rule, Variant>, batch.tile_count * kBlocksPerTile, kElementwiseThreads,
         workspace, batch);
}

}  // namespace fusedopt::cuda
