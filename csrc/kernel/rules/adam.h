// Adam and AdamW. With t the tensor's own count:
//
//   g <- g + l2_decay * p
//   m <- beta1 * m + (1 - beta1) * g
//   v <- beta2 * v + (1 - beta2) * g^2
//   u  = m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps) + decoupled_decay * p
//
// AMSGrad keeps the running maximum of v as a third moment, and puts that in the denominator.
#pragma once

#include "kernel/rules/rule.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Adam {
  static constexpr const char* kName = "Adam";
  static constexpr int kMoments = 2, kMostMoments = 3;
  static constexpr Coding kCoding = Coding::kAdam;
  static constexpr bool kLayerwise = false;

  using Variants = WithKernelsFor<Float32, BFloat16, BFloat16Master, Float32Mirrored, Float16Master,
                                  BFloat16Stochastic, Float32Coded, BFloat16Coded,
                                  BFloat16StochasticCoded, BFloat16MasterCoded,
                                  BFloat16Master24Coded, BFloat16Master24StochasticCoded, AnyCoded>;

  struct Numbers {
    FUSEDOPT_FIELDS(double, beta1, beta2, eps, weight_decay, decoupled, grad_averaging,
                    correct_moments, correct_rate, eps_inside_sqrt);
  };

  template <class Real>
  struct Factors {
    Real l2_decay, decoupled_decay;
    Real beta1, gain1, beta2, gain2;
    Real unbias1, unbias2_root;
    Real eps_inside, eps_outside;
  };

  template <class Real, class AdamNumbers>
  FUSEDOPT_INLINE static Factors<Real> derive(const AdamNumbers& n, uint64_t count, double& lr) {
    const double unbias1 = 1 / (1 - power(n.beta1, count));
    const double unbias2_root = 1 / ::sqrt(1 - power(n.beta2, count));
    if (n.correct_rate) lr *= unbias1 / unbias2_root;
    Factors<Real> f;
    f.l2_decay = Real(n.decoupled ? 0 : n.weight_decay);
    f.decoupled_decay = Real(n.decoupled ? n.weight_decay : 0);
    f.beta1 = Real(n.beta1);
    f.gain1 = Real(n.grad_averaging ? 1 - n.beta1 : 1);
    f.beta2 = Real(n.beta2);
    f.gain2 = Real(1 - n.beta2);
    f.unbias1 = Real(n.correct_moments ? unbias1 : 1);
    f.unbias2_root = Real(n.correct_moments ? unbias2_root : 1);
    f.eps_inside = Real(n.eps_inside_sqrt ? n.eps : 0);
    f.eps_outside = Real(n.eps_inside_sqrt ? 0 : n.eps);
    return f;
  }

  template <class Real, class Moments>
  FUSEDOPT_INLINE static Pack<Real> advance(const Factors<Real>& f, Moments& moments, Pack<Real> p,
                                            Pack<Real> g) {
    using P = Pack<Real>;
    g = add_decay(g, f.l2_decay, p);
    moments[0] = mad(P(f.beta1), moments[0], P(f.gain1) * g);
    const P v = moments[1] = mad(P(f.beta2), moments[1], P(f.gain2) * g * g);
    if constexpr (Moments::kCount == 3) moments[2] = select(moments[2] > v, moments[2], v);
    return direction(f, moments, p);
  }

  template <class Real, class Moments>
  FUSEDOPT_INLINE static Pack<Real> direction(const Factors<Real>& f, const Moments& moments,
                                              Pack<Real> p) {
    using P = Pack<Real>;
    const P v = moments.has_optional ? moments[Moments::kCount - 1] : moments[1];
    const P u = moments.over_root(moments[0] * P(f.unbias1), v, f.eps_inside, f.unbias2_root,
                                  f.eps_outside);
    return add_decay(u, f.decoupled_decay, p);
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
