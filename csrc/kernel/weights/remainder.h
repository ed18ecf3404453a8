// A float32 weight kept exactly as a bf16 parameter and a signed 16-bit remainder:
//
//   bits = (parameter << 16) + remainder
//
// The parameter is the nearest bf16, with ties away from zero; ties to even would need a 17th bit.
#pragma once

#include "kernel/weights/stored.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Remainder {
  FUSEDOPT_INLINE static Pack<float> join(const Stored& stored) {
    const Pack<float> rounded = from_bfloat16(stored.param);
    const Bits remainder = (stored.extra ^ Bits(0x8000)) - Bits(0x8000);  // Extends the sign.
    const Pack<float> exact = bit_cast<float>(bit_cast<uint32_t>(rounded) + remainder);
    // After the user overwrites a parameter its remainder is stale. That moves the weight by at
    // most half a bf16 step, except that it can wrap a zero round to NaN or make an infinity
    // finite.
    const Pack<float> nan_if_either = mad(rounded, Pack<float>(0), exact);
    return select(nan_if_either == nan_if_either, exact, rounded);
  }

  FUSEDOPT_INLINE static Stored split(Pack<float> weight, DType, const Rounding&) {
    return {carry_into_bfloat16(weight, Bits(0x8000)),
            select(weight == weight, bit_cast<uint32_t>(weight), Bits(0))};
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
