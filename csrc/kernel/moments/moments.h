// A window's moments as a rule sees them, however they are stored.
//
// A format of moments is a class template over Operands and Window with:
//   Format(operands, window)      starts the loads
//   value()                       the Moments
//   store(operands, span, array)  writes the Moments of each of the span's windows
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "kernel/arithmetic.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// Coarse moments are about to be rounded to a few bits, so quicker arithmetic will do for them.
template <class Real, int kMost, bool kCoarse = false>
struct Moments {
  Pack<Real> packs[kMost ? kMost : 1];  // C++ has no empty array.
  bool has_optional;  // Whether the last is there, where the rule can do without it.

  static constexpr int kCount = kMost;

  FUSEDOPT_INLINE Pack<Real>& operator[](int number) { return packs[number]; }
  FUSEDOPT_INLINE Pack<Real> operator[](int number) const { return packs[number]; }

  // Assigned whole, gcc copies them in pieces of 16 bytes, and the next load has to wait for those.
  FUSEDOPT_INLINE void assign(const Moments& other) {
    for (int i = 0; i < kCount; ++i) packs[i] = other.packs[i];
    has_optional = other.has_optional;
  }

  // Where no gradient comes, moments would decay into subnormal numbers and stay there for good.
  // A CPU takes many times as long over those, so there they go to zero just before.
  FUSEDOPT_INLINE void end_decay([[maybe_unused]] Pack<Real> g) {
    if constexpr (kSubnormalsAreSlow) {
      using P = Pack<Real>;
      constexpr Real kLeast = 4 * (std::is_same_v<Real, float> ? Real(FLT_MIN) : Real(DBL_MIN));
      const P least = select(g == P(0), P(kLeast), P(0));
      for (int i = 0; i < kCount; ++i)
        packs[i] = select(least > magnitude(packs[i]), P(0), packs[i]);
    }
  }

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
