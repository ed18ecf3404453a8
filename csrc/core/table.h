// The plain structs that describe one step to the kernels.
#pragma once

#include <cstdint>

#include "core/layout.h"

namespace fusedopt {

// A number that the host knows, or one that only the device that runs the step can read.
struct Scalar {
  double value;
  const void* address;
  bool is_double;

  FUSEDOPT_ANYWHERE double read() const {
    if (!address) return value;
    return is_double ? *static_cast<const double*>(address) : *static_cast<const float*>(address);
  }
};

enum class Correction : uint8_t {
  kNone,
  kMoments,   // Adam's bias correction.
  kStepSize,  // DeepSpeed's LAMB leaves the moments biased and scales the learning rate.
};

// One parameter group's settings. fusedopt/_hyper.py says what each means.
struct Hyper {
  Scalar lr, beta1, beta2;
  Scalar step;  // For rows that have no count of their own.
  double eps, weight_decay, max_grad_norm, min_ratio, max_ratio;
  uint64_t seed;
  Correction correction;
  bool decoupled, maximize, grad_averaging, eps_inside_sqrt;
};

// What applies to the step as a whole. Addresses are on the device that runs it, and may be null.
struct Control {
  Scalar grad_scale;           // Gradients are divided by it.
  Scalar found_inf;            // Anything but zero skips the step.
  const double* grad_squares;  // The squared norm of all gradients, if the step clips.
  float* grad_norm;            // Receives its root.
  float* trust_ratios;         // Receives a layer-wise rule's ratios, by Row::index.
};

// One dimension of a strided array. A list runs from the innermost outwards and ends with size 0.
struct Dim {
  int64_t size, stride;
};

// One parameter. Its elements are numbered in the order in which its state lies in memory.
struct alignas(16) Row {
  void* param;
  void* grad;
  void* exp_avg;
  void* exp_avg_sq;
  int64_t count;
  Layout layout;
  void* extra;  // The storage format's second array.
  void* max_exp_avg_sq;
  float* step;
  uint32_t param_dims, grad_dims;  // Offsets into Table::dims; 0 for an array like the state.
  uint32_t group;
  uint32_t index;  // Among all of the optimizer's parameters.
};

struct Table {
  const Row* rows;
  const uint32_t* first_tiles;  // Per row, and then the number of tiles.
  const Hyper* groups;
  const Dim* dims;
};

// Sums of squares over some elements of one parameter, for a layer-wise rule.
template <class Real>
struct alignas(2 * sizeof(Real)) Squares {
  Real weight, direction;
};

}  // namespace fusedopt
