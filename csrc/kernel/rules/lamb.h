// LAMB: Adam's direction u, scaled for each tensor by a trust ratio.
//
//   r  = |p| / |u| within [min_ratio, max_ratio], or 1 if either norm is zero or not finite
//   p <- p - lr * r * u
#pragma once

#include <cmath>

#include "kernel/rules/adam.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Lamb : Adam {
  static constexpr const char* kName = "lamb";
  static constexpr bool kLayerwise = true;

  FUSEDOPT_INLINE static double trust_ratio(const Hyper& hyper, Squares<double> squares) {
    const double ratio = ::sqrt(squares.weight / squares.direction);
    if (!(ratio > 0 && ratio < HUGE_VAL)) return 1;
    return ::fmin(::fmax(ratio, hyper.min_ratio), hyper.max_ratio);
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
