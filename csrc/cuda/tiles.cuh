// How a block gets from a tile number to its elements.
#pragma once

#include <cstdint>

#include "core/plan.h"
#include "cuda/window.cuh"
#include "cuda/workspace.h"
#include "kernel/operands.h"

namespace fusedopt::cuda {

// Kernels that take sums use this run for every dtype, so that bf16 with master weights adds the
// same numbers in the same order as float32.
constexpr int kSummingRun = 4;
constexpr int kTileThreads = kTileSize / kLanes;

// Blocks per multiprocessor that a kernel must fit: 64 registers a thread, or 128 for the variants
// that carry strides and float64.
template <class Variant>
FUSEDOPT_ANYWHERE constexpr int min_blocks(int threads) {
  return (Variant::kDense ? 1024 : 512) / threads;
}

struct Place {
  uint32_t row;
  int64_t first;  // The tile's first element in that row.
};

// A 32-way search by the whole warp: two rounds of loads for a thousand rows, four for a million.
// The last row that starts at or before the tile is never an empty one.
FUSEDOPT_INLINE Place locate(const Table& table, uint32_t row, uint32_t rows, uint32_t tile) {
  const uint32_t lane = threadIdx.x % kWarpSize;
  while (rows > 1) {
    const uint32_t stride = (rows + kWarpSize - 1) / kWarpSize;
    const uint32_t probe = lane * stride;
    const bool starts_before = probe < rows && table.first_tiles[row + probe] <= tile;
    const uint32_t passed = (__popc(__ballot_sync(kAllLanes, starts_before)) - 1) * stride;
    row += passed;
    rows = min(stride, rows - passed);
  }
  return {row, int64_t{tile - table.first_tiles[row]} * kTileSize};
}

// For a tile counted from the start of its batch.
FUSEDOPT_INLINE Place locate(const Table& table, const Batch& batch, uint32_t tile) {
  return locate(table, batch.first_row, batch.row_count, batch.first_tile + tile);
}

template <class... Pointer>
FUSEDOPT_INLINE bool all_aligned(Pointer... pointer) {
  return (reinterpret_cast<uintptr_t>(pointer) | ...) % kVectorBytes == 0;
}

// Calls visit(operands, window) for this thread's share of the elements from `first` on. A skipped
// row has none.
template <class Variant, class Shape, class Rule, class Visitor>
FUSEDOPT_INLINE void visit_window(const Row& row, const Dim* dims,
                                  const Coefficients<Rule, typename Variant::Real>& c,
                                  int64_t first, Visitor visit) {
  const int count = c.skip ? 0 : int(min(row.length - first, int64_t{Shape::kSpan}));
  const Operands<Rule, Variant> operands(row, dims, c);
  if constexpr (Variant::kDense) {
    if (count == Shape::kSpan &&
        all_aligned(row.param, row.grad, row.extra, row.moments[0], row.moments[1])) {
      return visit(operands, Window<Shape, true>{first, count});
    }
  }
  visit(operands, Window<Shape, false>{first, count});
}

template <class Rule, class Variant, class Shape, class Visitor>
FUSEDOPT_INLINE void visit_window(const Workspace& workspace, Place place, Visitor visit) {
  const auto c = coefficients_in<Rule, typename Variant::Real>(workspace.coefficients[place.row]);
  visit_window<Variant, Shape>(workspace.table.rows[place.row], workspace.table.dims, c,
                               place.first, visit);
}

}  // namespace fusedopt::cuda
