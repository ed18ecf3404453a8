// A storage format is a pair of functions between float32 weights and the bits of two arrays.
#pragma once

#include "kernel/array.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Stored {
  Bits param, extra;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
