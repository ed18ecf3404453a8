// The plain structs that describe one update to the kernels.
#pragma once

#include <cstdint>

#include "core/layout.h"
#include "core/numbers.h"

namespace fusedopt {

struct Group {
  Scalar lr;
  Scalar numbers[kMostNumbers];
  uint64_t seed;

  FUSEDOPT_ANYWHERE SharedNumbers shared() const { return read_numbers<SharedNumbers>(numbers); }

  template <class Rule>
  FUSEDOPT_ANYWHERE typename Rule::Numbers own() const {
    static_assert(kCountOf<SharedNumbers> + kCountOf<typename Rule::Numbers> <= kMostNumbers);
    return read_numbers<typename Rule::Numbers>(numbers + kCountOf<SharedNumbers>);
  }
};

// Steps that were skipped for their norm. It is in host memory, so reading it waits for nothing.
struct Skips {
  uint64_t total;
  uint64_t in_a_row;  // Up to the latest...
  uint64_t latest;    // ...which had this Control::step.
};

// What applies to the update as a whole. The device that runs it can reach the addresses, which may
// be null.
struct Control {
  Scalar grad_scale;           // Gradients are divided by it.
  Scalar found_inf;            // Anything but zero skips the update.
  const double* grad_squares;  // The squared norm of all gradients, if the update clips.
  float* grad_norm;            // Receives its root.
  const double* spoilt;        // If given, it skips rows by Row::index, and the norm skips none.
  float* trust_ratios;         // Receives a layer-wise rule's ratios, by Row::index.
  Skips* skips;
  uint64_t step;     // Numbers the steps from 1. It is 0 in a CUDA graph, which would repeat it.
  bool only_counts;  // No element is visited. Later updates do that, and leave the counts alone.
};

// One dimension of a strided array. A list runs from the innermost outwards and ends with size 0.
struct Dim {
  int64_t size, stride;
};

// One parameter. Its elements are numbered in the order in which its state lies in memory.
struct alignas(16) Row {
  void* param;
  void* grad;
  void* extra;  // The second array of its weights' format.
  void* moments[kMostMomentArrays];
  void* average;  // Of its weights, in float32, if it has one.
  int64_t length;
  Layout layout;
  void* count;                     // Of its updates so far. The group's count is added to it.
  uint32_t param_dims, grad_dims;  // Offsets into Table::dims; 0 for an array like the state.
  uint32_t index;                  // Among all of the optimizer's parameters.
  uint32_t group : 24;
  DType count_dtype : 8;  // float32 or float64.
};
static_assert(sizeof(Row) == 96, "Every byte of a row crosses the link to the GPU on every step.");

struct Table {
  const Row* rows;
  const uint32_t* first_tiles;  // Per row, and then the number of tiles.
  const Group* groups;
  const Dim* dims;
};

// Room for one row's coefficients (kernel/coefficients.h), of any rule and in either precision.
struct alignas(16) AnyCoefficients {
  char bytes[128];
};

// Sums of squares over some elements of one parameter, for a layer-wise rule.
template <class Real>
struct alignas(2 * sizeof(Real)) Squares {
  Real weight, direction;
};

}  // namespace fusedopt
