// LAMB: Adam's direction u, scaled for each tensor by a trust ratio.
//
//   r  = |p| / |u| within [min_ratio, max_ratio], or 1 if either norm is zero or not finite
//   p <- p - lr * r * u
#pragma once

#include "kernel/rules/adam.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Lamb : Adam {
  static constexpr const char* kName = "LAMB";
  static constexpr int kMostMoments = kMoments;
  static constexpr bool kLayerwise = true;

  // Fewer than Adam's, since each takes up to three kernels.
  using Variants = WithKernelsFor<Float32, BFloat16, BFloat16Stochastic, BFloat16Master, AnyCoded>;

  struct Numbers {
    FUSEDOPT_FIELDS(double, beta1, beta2, eps, weight_decay, decoupled, grad_averaging,
                    correct_moments, correct_rate, eps_inside_sqrt, min_ratio, max_ratio);
  };

  template <class Real>
  struct Factors : Adam::Factors<Real> {
    double min_ratio, max_ratio;
  };

  template <class Real>
  FUSEDOPT_INLINE static Factors<Real> derive(const Numbers& n, uint64_t count, double& lr) {
    return {Adam::derive<Real>(n, count, lr), n.min_ratio, n.max_ratio};
  }

  template <class Real>
  FUSEDOPT_INLINE static double trust_ratio(const Factors<Real>& f, Squares<double> squares) {
    const double ratio = ::sqrt(squares.weight / squares.direction);
    if (!(ratio > 0 && ratio < HUGE_VAL)) return 1;
    return ::fmin(::fmax(ratio, f.min_ratio), f.max_ratio);
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
