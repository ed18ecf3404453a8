// A format of weights is a pair of functions between float32 and the bits of two arrays:
//
//   join(stored)                           the weights
//   split(weights, extra_dtype, rounding)  what to store
#pragma once

#include "kernel/array.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Stored {
  Bits param, extra;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
