// What a pass over the tensors does in each window, for any rule. The CUDA and CPU kernels differ
// only in how they hand out windows and add up sums.
#pragma once

#include "kernel/elements.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// An infinite weight, such as a mask's, stays so. Its decay would otherwise make it inf - inf.
template <class Real>
FUSEDOPT_INLINE Pack<Real> descend(Pack<Real> weights, Real rate, Pack<Real> direction) {
  const auto is_finite = weights - weights == Pack<Real>(0);
  return select(is_finite, mad(Pack<Real>(-rate), direction, weights), weights);
}

// The whole step of an element-wise rule.
template <class Rule, class Variant, class Window>
FUSEDOPT_INLINE void update_pass(const Elements<Variant, Window>& at) {
  at.prefetch_grads();
  at.prefetch_weights_and_moments();
  const auto g = at.grads();
  const auto old = at.moments();
  const auto p = at.weights();
  const auto moments = Rule::advance(at.c, at.amsgrad(), old, p, g);
  at.set_moments(moments);
  at.set_weights(descend(p, at.c.lr, Rule::direction(at.c, moments, p)));
}

template <class Real>
struct Measured {
  Pack<Real> weights, direction;  // Zero past the end of the row.
};

// The first half of a layer-wise rule: advances the moments, and yields what the norms are of.
template <class Rule, class Variant, class Window>
FUSEDOPT_INLINE Measured<typename Variant::Real> measure_pass(const Elements<Variant, Window>& at) {
  at.prefetch_grads();
  at.prefetch_weights_and_moments();
  const auto g = at.grads();
  const auto old = at.moments();
  const auto p = at.weights();
  // From the moments as stored, because that is all that apply_pass will have.
  const auto stored = at.set_moments(Rule::advance(at.c, at.amsgrad(), old, p, g));
  auto direction = Rule::direction(at.c, stored, p);
  FUSEDOPT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!at.window.has(lane)) direction.set(lane, 0);  // It is 0 / 0 there if eps is 0.
  }
  return {p, direction};
}

// The second half, once the trust ratio is in lr. Recomputing the direction moves as many bytes as
// writing it out and reading it back would, and needs no scratch.
template <class Rule, class Variant, class Window>
FUSEDOPT_INLINE void apply_pass(const Elements<Variant, Window>& at) {
  at.prefetch_weights_and_moments();
  const auto moments = at.moments();
  const auto p = at.weights();
  at.set_weights(descend(p, at.c.lr, Rule::direction(at.c, moments, p)));
}

// For the gradient norm. Unscaling comes first, or a large loss scale could overflow the squares.
template <class Real, class Window>
FUSEDOPT_INLINE Pack<Real> unscaled(const Window& window, const Array& grad, Real inverse_scale) {
  return load<Real>(window, grad) * Pack<Real>(inverse_scale);
}

// Between the halves: finds a row's trust ratio from its sums, reports it, and returns the step
// size that includes it.
template <class Rule, class Real>
FUSEDOPT_INLINE Real layer_rate(const Table& table, const Row& row, Real lr,
                                Squares<double> squares, float* trust_ratios) {
  const double ratio = Rule::trust_ratio(table.groups[row.group], squares);
  if (trust_ratios) trust_ratios[row.index] = float(ratio);
  return Real(lr * ratio);
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
