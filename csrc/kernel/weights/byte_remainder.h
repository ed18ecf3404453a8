// The upper 24 bits of a float32 weight, as a bf16 parameter and a signed 8-bit remainder:
//
//   bits = (parameter << 16) + (remainder << 8)
//
// It is remainder.h with the last byte rounded away, to the nearest or at random.
#pragma once

#include "kernel/weights/remainder.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct ByteRemainder {
  FUSEDOPT_INLINE static Pack<float> join(const Stored& stored) {
    return Remainder::join({stored.param, stored.extra << 8});
  }

  FUSEDOPT_INLINE static Stored split(Pack<float> weight, DType, const Rounding& rounding) {
    const Bits carry = rounding.stochastic ? rounding.noise >> 8 : Bits(0x80);
    // The carry could take a NaN's bits round to zero.
    const Bits bits =
        select(weight == weight, bit_cast<uint32_t>(weight) + carry, Bits(0x7FFF0000));
    return {(bits + Bits(0x8000)) >> 16, bits >> 8};
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
