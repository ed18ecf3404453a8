// An fp16 parameter with a float32 master copy. fp16 is not a prefix of float32, so a remainder
// would not do.
#pragma once

#include "kernel/weights/stored.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Master {
  FUSEDOPT_INLINE static Pack<float> join(const Stored& stored) {
    const Pack<float> rounded = from_float16(stored.param), exact = bit_cast<float>(stored.extra);
    // A master that no longer rounds to its parameter is stale: the user has loaded new weights.
    return select(from_float16(to_float16(exact)) == rounded, exact, rounded);
  }

  FUSEDOPT_INLINE static Stored split(Pack<float> weight, DType, const Rounding&) {
    return {to_float16(weight), bit_cast<uint32_t>(weight)};
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
