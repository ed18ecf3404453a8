// One window of one row: the weights, gradients and moments there, whatever their storage.
#pragma once

#include "kernel/array.h"
#include "kernel/coefficients.h"
#include "kernel/weights.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class Real>
struct Moments {
  Pack<Real> m, v;
  Pack<Real> max_v;  // Equal to v without AMSGrad.
};

FUSEDOPT_INLINE const Dim* dims_at(const Dim* dims, const Layout& layout, uint32_t offset) {
  return layout.strided && offset ? dims + offset : nullptr;
}

FUSEDOPT_INLINE Array grad_of(const Row& row, const Layout& layout, const Dim* dims) {
  return {row.grad, layout.grad, dims_at(dims, layout, row.grad_dims)};
}

template <class Variant, class Window>
class Elements {
 public:
  using Real = typename Variant::Real;

  FUSEDOPT_INLINE Elements(const Row& row, const Dim* dims, const Coefficients<Real>& c,
                           const Window& window)
      : c(c),
        window(window),
        layout_(Variant::layout(row.layout)),
        param_{row.param, layout_.param, dims_at(dims, layout_, row.param_dims)},
        grad_(grad_of(row, layout_, dims)),
        extra_{row.extra, layout_.extra},
        m_{row.exp_avg, layout_.state},
        v_{row.exp_avg_sq, layout_.state},
        max_v_{row.max_exp_avg_sq, layout_.state},
        noise_(layout_.stochastic, c.noise_key, window) {}

  FUSEDOPT_INLINE void prefetch_weights_and_moments() const {
    prefetch(window, param_);
    if (layout_.format != Format::kPlain) prefetch(window, extra_);
    prefetch(window, m_);
    prefetch(window, v_);
    if (layout_.amsgrad) prefetch(window, max_v_);
  }
  FUSEDOPT_INLINE void prefetch_grads() const { prefetch(window, grad_); }

  FUSEDOPT_INLINE Pack<Real> grads() const { return load<Real>(window, grad_); }

  FUSEDOPT_INLINE Pack<Real> weights() const {
    if (is_float64<Real>(param_)) return convert<Real>(load_as<double>(window, param_));
    Stored stored{load_bits(window, param_), Bits(0)};
    if (reads_extra(layout_.format)) stored.extra = load_bits(window, extra_);
    return convert<Real>(join_weights(layout_, stored));
  }

  FUSEDOPT_INLINE void set_weights(Pack<Real> weights) const {
    if (is_float64<Real>(param_)) return store_as(window, param_, convert<double>(weights));
    const Stored stored = split_weights(layout_, convert<float>(weights), noise_.for_param());
    store_bits(window, param_, stored.param);
    if (layout_.format != Format::kPlain) store_bits(window, extra_, stored.extra);
  }

  FUSEDOPT_INLINE bool amsgrad() const { return layout_.amsgrad; }

  FUSEDOPT_INLINE Moments<Real> moments() const {
    const Pack<Real> m = load<Real>(window, m_), v = load<Real>(window, v_);
    return {m, v, amsgrad() ? load<Real>(window, max_v_) : v};
  }

  // Returns them as they were rounded.
  FUSEDOPT_INLINE Moments<Real> set_moments(const Moments<Real>& moments) const {
    const Pack<Real> m = store(window, m_, moments.m, noise_.for_exp_avg());
    const Pack<Real> v = store(window, v_, moments.v, noise_.for_exp_avg_sq());
    return {m, v, amsgrad() ? store(window, max_v_, moments.max_v, noise_.for_exp_avg_sq()) : v};
  }

  const Coefficients<Real>& c;
  const Window window;

 private:
  const Layout layout_;
  const Array param_, grad_, extra_, m_, v_, max_v_;
  const Noise noise_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
