// A layer-wise rule, such as LAMB, for tensors of any size and for shards:
//
//   measure  advances the moments and writes each tile's sums of squares    24 bytes per float32
//   sum      adds each row's tiles
//            (shards add their sums to the other ranks' here)
//   settle   folds each row's trust ratio into its step size
//   apply    moves the weights                                              16 bytes per float32
#pragma once

#include "cuda/kernels/prepare.cuh"
#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "kernel/passes.h"

namespace fusedopt::cuda {

template <class Variant>
using TileShape = Shape<kTileThreads, Variant::kCoded ? kLanes : kSummingRun>;
constexpr int kSumThreads = 1024;

template <class Real>
FUSEDOPT_INLINE Squares<Real> squares_of(const Measured<Real>& measured) {
  return {sum_of_squares(measured.weights), sum_of_squares(measured.direction)};
}

FUSEDOPT_INLINE Squares<double>& squares_of_row(const Workspace& workspace, uint32_t r,
                                                Squares<double>* shard_squares) {
  return shard_squares ? shard_squares[workspace.table.rows[r].index] : workspace.row_squares[r];
}

template <class Rule, class Variant>
__global__ void __launch_bounds__(kTileThreads, min_blocks<Variant>(kTileThreads))
    measure_kernel(Workspace workspace, Batch batch, Squares<typename Variant::Real>* tile_sums) {
  using Sums = Squares<typename Variant::Real>;
  __shared__ Sums per_warp[kTileThreads / kWarpSize];
  await_earlier_kernels();
  const Place place = locate(workspace.table, batch, blockIdx.x);
  Sums sums;
  visit_window<Rule, Variant, TileShape<Variant>>(
      workspace, place,
      [&](const auto& row, auto window) { sums = squares_of(measure_pass(row, window)); });
  sums = block_sum(sums, per_warp);
  if (threadIdx.x == 0) tile_sums[blockIdx.x] = sums;
}

// A block per row.
template <class Real>
__global__ void __launch_bounds__(kSumThreads)
    sum_kernel(Workspace workspace, Batch batch, Squares<double>* shard_squares) {
  __shared__ Squares<double> per_warp[kSumThreads / kWarpSize];
  await_earlier_kernels();
  const uint32_t r = batch.first_row + blockIdx.x;
  const uint32_t first = workspace.table.first_tiles[r];
  const uint32_t tiles = workspace.table.first_tiles[r + 1] - first;
  const auto* tile_sums = workspace.tile_sums<Squares<Real>>(batch) + (first - batch.first_tile);
  Squares<double> sums{};
#pragma unroll 8
  for (uint32_t i = threadIdx.x; i < tiles; i += kSumThreads) {
    const Squares<Real> tile = tile_sums[i];
    sums = sums + Squares<double>{tile.weight, tile.direction};
  }
  sums = block_sum(sums, per_warp);
  if (threadIdx.x == 0) squares_of_row(workspace, r, shard_squares) = sums;
}

// A thread per row.
template <class Rule, class Real>
__global__ void __launch_bounds__(kRowThreads)
    settle_kernel(Workspace workspace, Batch batch, Squares<double>* shard_squares,
                  float* trust_ratios) {
  await_earlier_kernels();
  const uint32_t position = blockIdx.x * kRowThreads + threadIdx.x;
  if (position >= batch.row_count) return;
  const uint32_t r = batch.first_row + position;
  auto& c = coefficients_in<Rule, Real>(workspace.coefficients[r]);
  c.lr = layer_rate(c, workspace.table.rows[r].index, squares_of_row(workspace, r, shard_squares),
                    trust_ratios);
}

// From the last tile to the first, to start on what measure_kernel left in L2.
template <class Rule, class Variant>
__global__ void __launch_bounds__(kTileThreads, min_blocks<Variant>(kTileThreads))
    apply_kernel(Workspace workspace, Batch batch) {
  await_earlier_kernels();
  const Place place = locate(workspace.table, batch, batch.tile_count - 1 - blockIdx.x);
  visit_window<Rule, Variant, TileShape<Variant>>(
      workspace, place, [](const auto& row, auto window) { apply_pass(row, window); });
}

// For some of the batch's tiles.
template <class Rule, class Variant>
void launch_measure(const Launcher& launch, const Workspace& workspace, const Batch& batch,
                    const Batch& tiles) {
  auto* const sums = workspace.tile_sums<Squares<typename Variant::Real>>(batch);
  launch(measure_kernel<Rule, Variant>, tiles.tile_count, kTileThreads, workspace, tiles,
         sums + (tiles.first_tile - batch.first_tile));
}

template <class Real>
void launch_sum(const Launcher& launch, const Workspace& workspace, const Batch& batch,
                Squares<double>* shard_squares) {
  launch(sum_kernel<Real>, batch.row_count, kSumThreads, workspace, batch, shard_squares);
}

template <class Rule, class Real>
void launch_settle(const Launcher& launch, const Workspace& workspace, const Batch& batch,
                   Squares<double>* shard_squares, float* trust_ratios) {
  launch(settle_kernel<Rule, Real>, blocks_for(batch.row_count, kRowThreads), kRowThreads,
         workspace, batch, shard_squares, trust_ratios);
}

template <class Rule, class Variant>
void launch_apply(const Launcher& launch, const Workspace& workspace, const Batch& tiles) {
  launch(apply_kernel<Rule, Variant>, tiles.tile_count, kTileThreads, workspace, tiles);
}

}  // namespace fusedopt::cuda
