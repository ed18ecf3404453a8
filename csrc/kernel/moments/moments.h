// A window's moments as a rule sees them, however they are stored.
//
// A format of moments is a class template over Operands and Window with:
//   Format(operands, window)      starts the loads
//   value()                       the Moments
//   store(operands, span, array)  writes the Moments of each of the span's windows
#pragma once

#include <cfloat>
#include <cmath>

#include "kernel/arithmetic.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// Coarse moments are about to be rounded to a few bits, so quicker arithmetic will do for them.
template <class Real, int kMost, bool kCoarse = false>
struct Moments {
  Pack<Real> packs[kMost];
  bool has_optional;  // Whether the last is there, where the rule can do without it.

  static constexpr int kCount = kMost;

  FUSEDOPT_INLINE Pack<Real>& operator[](int number) { return packs[number]; }
  FUSEDOPT_INLINE Pack<Real> operator[](int number) const { return packs[number]; }

  // a / (sqrt(v + inside) * factor + outside)
  FUSEDOPT_INLINE static Pack<Real> over_root(Pack<Real> a, Pack<Real> v, Real inside, Real factor,
                                              Real outside) {
    using P = Pack<Real>;
    if constexpr (kCoarse) {
      return quick_divide(a, mad(quick_root(v + P(inside + FLT_MIN)), P(factor), P(outside)));
    } else {
      return a / mad(root(v + P(inside)), P(factor), P(outside));
    }
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
