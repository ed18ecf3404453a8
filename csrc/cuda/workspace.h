// The device memory that one update's kernels share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/plan.h"

namespace fusedopt::cuda {

constexpr int kTileSize = 4096;

// A word that one block of the resident kernel posts for another.
using Mailbox = unsigned long long;

// Each batch has a region of its own in Workspace::tile_sum_bytes. Only the last can be float64.
FUSEDOPT_ANYWHERE size_t tile_sums_offset(const Batch& batch) {
  return (batch.first_tile + size_t{batch.is_double && batch.first_tile % 2}) * sizeof(Mailbox);
}

struct Workspace {
  // Copied from the host.
  Table table;
  const Row* chunk_rows;  // For state on the host.

  // Zero when the update starts.
  uint32_t* norm_blocks_done;
  Mailbox* row_mailboxes;
  char* tile_sum_bytes;  // Zeroed only as far as resident batches reach.

  // Written before they are read.
  AnyCoefficients* coefficients;  // Per row.
  Squares<double>* row_squares;   // Per row, unless the caller holds them for shards.
  double* norm_block_sums;
  float* average_gains;  // Per row. Null unless some row has an average.

  template <class Sums>
  FUSEDOPT_ANYWHERE Sums* tile_sums(const Batch& batch) const {
    return reinterpret_cast<Sums*>(tile_sum_bytes + tile_sums_offset(batch));
  }
};

}  // namespace fusedopt::cuda
