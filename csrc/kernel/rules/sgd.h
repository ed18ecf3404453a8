// Stochastic gradient descent, as torch has it. Without momentum there is no b, and u = g.
//
//   g <- g + weight_decay * p
//   b <- momentum * b + (1 - dampening) * g        the first update does not dampen
//   u  = b, or g + momentum * b with nesterov
#pragma once

#include "kernel/rules/rule.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Sgd {
  static constexpr const char* kName = "SGD";
  static constexpr int kMoments = 0, kMostMoments = 1;
  static constexpr Coding kCoding = Coding::kEven;
  static constexpr bool kLayerwise = false;

  using Variants =
      WithKernelsFor<WithOptional<Float32>, WithOptional<BFloat16Stochastic>,
                     WithOptional<Float32Coded>, WithOptional<BFloat16StochasticCoded>,
                     WithOptional<BFloat16Master24StochasticCoded>, AnyCoded, WithOptional<Dense>>;

  struct Numbers {
    FUSEDOPT_FIELDS(double, momentum, dampening, weight_decay, nesterov, decay_after_momentum);
  };

  template <class Real>
  struct Factors {
    Real decay_before, decay_after, momentum, gain;
    bool nesterov;
  };

  template <class Real>
  FUSEDOPT_INLINE static Factors<Real> derive(const Numbers& n, uint64_t count, double&) {
    const double after = n.decay_after_momentum ? n.weight_decay : 0;
    return {Real(n.weight_decay - after), Real(after), Real(n.momentum),
            Real(count == 1 ? 1 : 1 - n.dampening), n.nesterov != 0};
  }

  template <class Real, class Moments>
  FUSEDOPT_INLINE static Pack<Real> advance(const Factors<Real>& f, Moments& moments, Pack<Real> p,
                                            Pack<Real> g) {
    using P = Pack<Real>;
    P u = g = add_decay(g, f.decay_before, p);
    if (Moments::kCount == 1 && moments.has_optional) {
      const P b = moments[0] = mad(P(f.momentum), moments[0], P(f.gain) * g);
      u = f.nesterov ? mad(P(f.momentum), b, g) : b;
    }
    return add_decay(u, f.decay_after, p);
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
