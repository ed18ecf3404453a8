// The first of Muon's two passes (Jordan et al., 2024). fusedopt/_muon orthogonalizes the direction
// u, and hands the result to SGD's kernels as a gradient.
//
//   b <- momentum * b + (1 - momentum) * g
//   u  = b, or momentum * b + (1 - momentum) * g with nesterov
#pragma once

#include "kernel/rules/rule.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Muon {
  static constexpr const char* kName = "Muon";
  static constexpr int kMoments = 1, kMostMoments = 1;
  static constexpr Coding kCoding = Coding::kEven;
  static constexpr bool kLayerwise = false;

  using Variants = WithKernelsFor<Float32, AnyCoded>;

  struct Numbers {
    FUSEDOPT_FIELDS(double, momentum, nesterov);
  };

  template <class Real>
  struct Factors {
    Real momentum, gain;
    bool nesterov;
  };

  template <class Real>
  FUSEDOPT_INLINE static Factors<Real> derive(const Numbers& n, uint64_t, double&) {
    return {Real(n.momentum), Real(1 - n.momentum), n.nesterov != 0};
  }

  template <class Real, class Moments>
  FUSEDOPT_INLINE static Pack<Real> direct(const Factors<Real>& f, Moments& moments, Pack<Real> g) {
    using P = Pack<Real>;
    const P fresh = P(f.gain) * g;
    const P b = moments[0] = mad(P(f.momentum), moments[0], fresh);
    return f.nesterov ? mad(P(f.momentum), b, fresh) : b;
  }
};

template <>
inline constexpr bool kOnlyDirects<Muon> = true;

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
