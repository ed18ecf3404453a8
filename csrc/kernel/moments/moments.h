// A window's moments as a rule sees them, however they are stored.
//
// A format of moments is a class template over Operands and Window with:
//   Format(operands, window)      starts the loads
//   value()                       the Moments
//   store(operands, span, array)  writes the Moments of each of the span's windows
#pragma once

#include "kernel/pack.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class Real, int kMost>
struct Moments {
  Pack<Real> packs[kMost];
  bool has_optional;  // Whether the last is there, where the rule can do without it.

  static constexpr int kCount = kMost;

  FUSEDOPT_INLINE Pack<Real>& operator[](int number) { return packs[number]; }
  FUSEDOPT_INLINE Pack<Real> operator[](int number) const { return packs[number]; }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
