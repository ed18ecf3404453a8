// The squared norm of all gradients on a device, of any dtypes, in one launch.
//
// Each thread squares a pack in the row's own precision and adds the packs up in float64. The block
// that finishes last adds the blocks' sums. Tiles go from last to first, so that the update, which
// goes from first to last, starts on gradients that are still in L2.
#pragma once

#include "cuda/launch.cuh"
#include "cuda/reduce.cuh"
#include "kernel/passes.h"

namespace fusedopt::cuda {

// Only one array is read, so a thread takes two packs of a tile to keep enough bytes in flight.
constexpr int kNormThreads = kTileThreads / 2;

template <bool kWhole, class Real>
FUSEDOPT_INLINE double tile_grad_squares(const Array& grad, int64_t first, int count,
                                         Real inverse_scale) {
  using Half = Shape<kNormThreads, kSummingRun>;
  const Window<Half, kWhole> lower{first, count}, upper{first + Half::kSpan, count - Half::kSpan};
  if constexpr (kWhole) {
    const Pack<Real> a = unscaled(lower, grad, inverse_scale);
    const Pack<Real> b = unscaled(upper, grad, inverse_scale);
    return double(sum_of_squares(a)) + double(sum_of_squares(b));
  } else {
    double sum = 0;
#pragma unroll 1
    for (int half = 0; half < 2; ++half) {
      sum += sum_of_squares(unscaled(half ? upper : lower, grad, inverse_scale));
    }
    return sum;
  }
}

FUSEDOPT_INLINE double tile_grad_squares(const Table& table, Place place, double inverse_scale) {
  const Row& row = table.rows[place.row];
  const Array grad = grad_of(row, row.layout, table.dims);
  const int count = int(min(row.length - place.first, int64_t{kTileSize}));
  if (row.layout.needs_double()) {
    return tile_grad_squares<false>(grad, place.first, count, inverse_scale);
  }
  if (count < kTileSize || grad.dims || !all_aligned(grad.data)) {
    return tile_grad_squares<false>(grad, place.first, count, float(inverse_scale));
  }
  const auto as = [&](DType constant) {
    return tile_grad_squares<true>({grad.data, constant}, place.first, count, float(inverse_scale));
  };
  return grad.dtype == DType::kFloat32    ? as(DType::kFloat32)
         : grad.dtype == DType::kBFloat16 ? as(DType::kBFloat16)
                                          : as(DType::kFloat16);
}

__global__ void __launch_bounds__(kNormThreads, 1024 / kNormThreads)
    grad_norm_kernel(Workspace workspace, uint32_t rows, uint32_t tiles, Scalar grad_scale,
                     double* total, double* spoilt) {
  __shared__ double per_warp[kNormThreads / kWarpSize];
  __shared__ bool is_last;
  await_earlier_kernels();
  const double inverse_scale = 1 / grad_scale.read();
  double* const block_sums = workspace.norm_block_sums;

  double sum = 0;
  for (uint32_t t = blockIdx.x; t < tiles; t += gridDim.x) {
    const Place place = locate(workspace.table, 0, rows, tiles - 1 - t);
    const double squares = tile_grad_squares(workspace.table, place, inverse_scale);
    if (spoilt && !(squares < HUGE_VAL)) spoilt[workspace.table.rows[place.row].index] = 1;
    sum += squares;
  }
  sum = block_sum(sum, per_warp);
  if (threadIdx.x == 0) {
    block_sums[blockIdx.x] = sum;
    __threadfence();
    is_last = atomicAdd(workspace.norm_blocks_done, 1) == gridDim.x - 1;
    __threadfence();
  }
  __syncthreads();
  if (!is_last) return;

  sum = 0;
  for (uint32_t b = threadIdx.x; b < gridDim.x; b += kNormThreads) sum += __ldcg(block_sums + b);
  sum = block_sum(sum, per_warp);
  if (threadIdx.x == 0) *total = sum;
}

}  // namespace fusedopt::cuda
