// What the rules are written with. A rule is a struct that declares:
//
//   kName                     as in fusedopt/_engine/rules.py
//   Numbers                   what a group gives it, beside lr
//   kMoments, kMostMoments    from 0 to 3; if they differ, by one, the last is optional
//   kCoding                   how they are kept in 8 bits
//   Variants                  the layouts that get kernels of their own
//   Factors<Real>, derive()   what it needs of the numbers and the count; this may scale lr
//   advance()                 updates the moments, and returns u for p <- p - lr * u
//   kLayerwise                if set, direction() finds u again, and trust_ratio() scales it
#pragma once

#include <cmath>
#include <cstdint>

#include "core/numbers.h"
#include "kernel/pack.h"
#include "kernel/variants.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// Such a rule has direct() in the place of advance(). It sees no weights, and its u is written to
// the row's `param`, which is then scratch memory.
template <class Rule>
inline constexpr bool kOnlyDirects = false;

// Without decay an infinite weight must not put 0 * inf into the moments.
template <class Real>
FUSEDOPT_INLINE Pack<Real> add_decay(Pack<Real> to, Real decay, Pack<Real> p) {
  return decay != 0 ? mad(Pack<Real>(decay), p, to) : to;
}

// By squaring: counts are whole, and on a GPU pow() would be the longest chain in its kernel.
FUSEDOPT_INLINE double power(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
