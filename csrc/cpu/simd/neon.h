// The operations of pack.h that gcc's generic vectors do not turn into NEON's own instructions.
#pragma once

#include <arm_neon.h>

#include "cpu/simd/pack.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

FUSEDOPT_INLINE Pack<float> mad(Pack<float> a, Pack<float> b, Pack<float> c) {
  return Pack<float>::of(vfmaq_f32(c.vector, a.vector, b.vector));
}

FUSEDOPT_INLINE Pack<float> root(Pack<float> pack) {
  return Pack<float>::of(vsqrtq_f32(pack.vector));
}

FUSEDOPT_INLINE Pack<float> from_float16(Bits stored) {
  return Pack<float>::of(vcvt_f32_f16(vreinterpret_f16_u16(vmovn_u32(stored.vector))));
}

FUSEDOPT_INLINE Bits to_float16(Pack<float> value) {
  return Bits::of(vmovl_u16(vreinterpret_u16_f16(vcvt_f16_f32(value.vector))));
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
