// The device memory that one step's kernels share.
#pragma once

#include <cstdint>

#include "core/coefficients.h"
#include "core/table.h"

namespace fusedopt::cuda {

constexpr int kTileSize = 4096;

// Where the blocks that hold one row of the resident kernel meet.
struct alignas(16) Rendezvous {
  unsigned long long rate;  // Zero until the step size is known; then a flag above its bits.
  uint32_t arrived;         // Tiles whose sums are in.
};

struct Workspace {
  // Copied from the host.
  Table table;
  uint32_t* blocks_done;  // Of the norm kernel; arrives as zero.

  // Written by the kernels.
  bool* skip;
  AnyCoefficients* coefficients;  // Per row.
  Rendezvous* rendezvous;         // Per row.
  Squares<double>* row_squares;   // Per row, unless the caller holds them for shards.
  void* partial_sums;             // Per block or per tile; each kernel uses it in turn.
};

}  // namespace fusedopt::cuda
