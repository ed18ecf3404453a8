// Sums in a fixed order. There is no floating-point atomic anywhere, so every run gives equal bits.
#pragma once

#include "core/table.h"
#include "cuda/tiles.cuh"

namespace fusedopt::cuda {

template <class Real>
FUSEDOPT_INLINE Squares<Real> operator+(Squares<Real> a, Squares<Real> b) {
  return {a.weight + b.weight, a.direction + b.direction};
}

template <class Real>
FUSEDOPT_INLINE Real sum_of_squares(Pack<Real> pack) {
  Real sum = 0;
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) sum = fma(pack[lane], pack[lane], sum);
  return sum;
}

// Every lane gets the result.
template <class Real>
FUSEDOPT_INLINE Real warp_sum(Real value) {
#pragma unroll
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2) {
    value += __shfl_xor_sync(kAllLanes, value, distance);
  }
  return value;
}

template <class Real>
FUSEDOPT_INLINE Squares<Real> warp_sum(Squares<Real> squares) {
  return {warp_sum(squares.weight), warp_sum(squares.direction)};
}

FUSEDOPT_INLINE bool in_first_warp() { return threadIdx.x < kWarpSize; }

// The first warp gets the result. The others run on at once, so `per_warp` must not be used again
// until after another barrier.
template <class T, int kWarps>
FUSEDOPT_INLINE T block_sum(T value, T (&per_warp)[kWarps]) {
  value = warp_sum(value);
  if (threadIdx.x % kWarpSize == 0) per_warp[threadIdx.x / kWarpSize] = value;
  __syncthreads();
  return in_first_warp() ? warp_sum(threadIdx.x < kWarps ? per_warp[threadIdx.x] : T{}) : T{};
}

}  // namespace fusedopt::cuda
