// Adam and AdamW. With t the tensor's own step count:
//
//   g <- g * grad_factor + l2_decay * p
//   m <- beta1 * m + (1 - beta1) * g
//   v <- beta2 * v + (1 - beta2) * g^2
//   u  = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + decoupled_decay * p
//   p <- p - lr * u
//
// AMSGrad puts the running maximum of v in the denominator.
#pragma once

#include "kernel/elements.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Adam {
  static constexpr const char* kName = "adam";
  static constexpr bool kLayerwise = false;

  template <class Real>
  FUSEDOPT_INLINE static Moments<Real> advance(const Coefficients<Real>& c, bool amsgrad,
                                               const Moments<Real>& old, Pack<Real> p,
                                               Pack<Real> g) {
    using P = Pack<Real>;
    g = add_decay(g * P(c.grad_factor), c.l2_decay, p);
    const P m = mad(P(c.beta1), old.m, P(c.gain1) * g);
    const P v = mad(P(c.beta2), old.v, P(c.gain2) * g * g);
    return {m, v, amsgrad ? select(old.max_v > v, old.max_v, v) : v};
  }

  template <class Real>
  FUSEDOPT_INLINE static Pack<Real> direction(const Coefficients<Real>& c,
                                              const Moments<Real>& moments, Pack<Real> p) {
    using P = Pack<Real>;
    const P spread = root(moments.max_v + P(c.eps_inside));
    const P denominator = mad(spread, P(c.unbias2_root), P(c.eps_outside));
    return add_decay(moments.m * P(c.unbias1) / denominator, c.decoupled_decay, p);
  }

 private:
  // Without decay an infinite weight must not put 0 * inf into the moments.
  template <class Real>
  FUSEDOPT_INLINE static Pack<Real> add_decay(Pack<Real> to, Real decay, Pack<Real> p) {
    return decay != 0 ? mad(Pack<Real>(decay), p, to) : to;
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
