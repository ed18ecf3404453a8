// Adagrad (Duchi et al., 2011), as torch has it. With t the tensor's own count:
//
//   g <- g + weight_decay * p
//   s <- s + g^2
//   u  = g / (sqrt(s) + eps) / (1 + (t - 1) * lr_decay)
#pragma once

#include "kernel/rules/rule.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Adagrad {
  static constexpr const char* kName = "Adagrad";
  static constexpr int kMoments = 1, kMostMoments = 1;
  static constexpr Coding kCoding = Coding::kSquares;
  static constexpr bool kLayerwise = false;

  using Variants = WithKernelsFor<Float32, Float32Coded, BFloat16StochasticCoded,
                                  BFloat16Master24StochasticCoded, AnyCoded>;

  struct Numbers {
    FUSEDOPT_FIELDS(double, lr_decay, eps, weight_decay, decay_in_sum_only);
  };

  template <class Real>
  struct Factors {
    Real eps, decay_in_sum, decay_in_direction;
  };

  template <class Real>
  FUSEDOPT_INLINE static Factors<Real> derive(const Numbers& n, uint64_t count, double& lr) {
    lr /= 1 + double(count - 1) * n.lr_decay;
    return {Real(n.eps), Real(n.weight_decay), Real(n.decay_in_sum_only ? 0 : n.weight_decay)};
  }

  template <class Real, class Moments>
  FUSEDOPT_INLINE static Pack<Real> advance(const Factors<Real>& f, Moments& moments, Pack<Real> p,
                                            Pack<Real> g) {
    const Pack<Real> decayed = add_decay(g, f.decay_in_sum, p);
    moments[0] = mad(decayed, decayed, moments[0]);
    return moments.over_root(add_decay(g, f.decay_in_direction, p), moments[0], 0, 1, f.eps);
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
