// The work between Muon's matrix products that torch's kernels do far below the speed of memory.
// fusedopt/_engine/matrices.py sees to the conditions.
#pragma once

#include <cstdint>

namespace fusedopt::cuda {

// A contiguous batch in fp16, aligned to 16 bytes, and the stream that works on it.
struct Matrices {
  int device;
  void* stream;
  void* data;
  uint32_t count;
  int64_t rows, columns;
};

// target = source * new_norm / max(norms, least_norm). A matrix has a multiple of 4 elements.
void normalize(const Matrices& target, const float* source, const float* norms, float least_norm,
               float new_norm);

// Fills what lies left of the diagonal's blocks of `band` rows from what lies above them, and gives
// `copy`, if there is one, all the rest. The side is a multiple of 8, and the band one of 64.
void reflect(const Matrices& squares, int band, void* copy);

}  // namespace fusedopt::cuda
