// Lion (Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023):
//
//   u  = sign(beta1 * m + (1 - beta1) * g) + weight_decay * p
//   m <- beta2 * m + (1 - beta2) * g
#pragma once

#include "kernel/rules/rule.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Lion {
  static constexpr const char* kName = "Lion";
  static constexpr int kMoments = 1, kMostMoments = 1;
  static constexpr Coding kCoding = Coding::kLogarithmic;
  static constexpr bool kLayerwise = false;

  using Variants =
      WithKernelsFor<Float32, BFloat16, BFloat16Stochastic, BFloat16Master, Float32Coded,
                     BFloat16StochasticCoded, BFloat16Master24StochasticCoded, AnyCoded>;

  struct Numbers {
    FUSEDOPT_FIELDS(double, beta1, beta2, weight_decay, sign_of_zero);
  };

  template <class Real>
  struct Factors {
    Real beta1, gain1, beta2, gain2, weight_decay, sign_of_zero;
  };

  template <class Real>
  FUSEDOPT_INLINE static Factors<Real> derive(const Numbers& n, uint64_t, double&) {
    return {Real(n.beta1),     Real(1 - n.beta1),    Real(n.beta2),
            Real(1 - n.beta2), Real(n.weight_decay), Real(n.sign_of_zero)};
  }

  template <class Real, class Moments>
  FUSEDOPT_INLINE static Pack<Real> advance(const Factors<Real>& f, Moments& moments, Pack<Real> p,
                                            Pack<Real> g) {
    using P = Pack<Real>;
    const P c = mad(P(f.beta1), moments[0], P(f.gain1) * g);
    moments[0] = mad(P(f.beta2), moments[0], P(f.gain2) * g);
    // The last case passes a NaN on. A sign of zero would freeze that weight in silence.
    const P sign = select(c > P(0), P(1), select(P(0) > c, P(-1), c + P(f.sign_of_zero)));
    return add_decay(sign, f.weight_decay, p);
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
