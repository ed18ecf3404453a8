// Cuts a plan whose state is in host memory into chunks that fit the bays of a dock on the GPU.
//
// A chunk is a run of a batch's tiles, with copies of their rows whose state points into its bay.
// Elements keep their numbers, and rows their coefficients, so the kernels cannot tell.
#pragma once

#include <cstddef>
#include <vector>

#include "core/plan.h"

namespace fusedopt {

// The arrays of the state, as bits.
enum Arrays { kNoArrays = 0, kMomentArrays = 1, kWeightArrays = 2, kAllArrays = 3 };

// A piece of one array.
struct Transfer {
  char* host;
  char* device;
  size_t bytes;
  Arrays kind;
};

struct Chunk {
  size_t batch;  // A position in the plan's batches...
  Batch tiles;   // ...and the part of it that is here.
  size_t bay;
  size_t first_copy;  // Where its rows start in Chunks::rows.
  std::vector<Transfer> transfers;
};

// Bays of equal size, used in turn.
struct Bays {
  static constexpr size_t kAlignment = 256;

  char* memory;
  size_t count, bytes_each;
  size_t next = 0;
};

struct Chunks {
  Chunks() = default;
  // Takes a bay for each chunk. It must have room for a tile of every array.
  Chunks(const Plan& plan, int64_t tile_size, Bays& bays);

  std::vector<Chunk> chunks;
  std::vector<Row> rows;
};

}  // namespace fusedopt
