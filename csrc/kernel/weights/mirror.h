// A float32 parameter with a 16-bit copy that is only ever written. It saves an engine that keeps
// its own master weights, such as DeepSpeed, a pass over them.
#pragma once

#include "kernel/weights/stored.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Mirror {
  FUSEDOPT_INLINE static Pack<float> join(const Stored& stored) {
    return bit_cast<float>(stored.param);
  }

  FUSEDOPT_INLINE static Stored split(Pack<float> weight, DType mirror, const Rounding&) {
    return {bit_cast<uint32_t>(weight),
            mirror == DType::kBFloat16 ? to_bfloat16(weight) : to_float16(weight)};
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
