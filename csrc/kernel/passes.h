// What a pass over the tensors does in each span, for any rule. The CUDA and CPU kernels differ
// only in how they hand out spans and add up sums.
#pragma once

#include "kernel/moments.h"
#include "kernel/rules/rule.h"
#include "kernel/weights.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// An infinite weight, such as a mask's, stays so. Its decay would otherwise make it inf - inf.
template <class Real>
FUSEDOPT_INLINE Pack<Real> descend(Pack<Real> weights, Real rate, Pack<Real> direction) {
  const auto is_finite = weights - weights == Pack<Real>(0);
  return select(is_finite, mad(Pack<Real>(-rate), direction, weights), weights);
}

// Reads a window of everything, and applies the rule. Nothing is written.
template <class Rule, class Variant, class Window>
struct Advanced {
  using Real = typename Variant::Real;
  using Format = MomentsAt<Rule, Variant, Window>;

  FUSEDOPT_INLINE Advanced(const Operands<Rule, Variant>& row, const Window& window)
      : stored_weights(row, window) {
    const Fetched<Real, Window> grads(window, row.grad);
    const Format stored_moments(row, window);
    weights = stored_weights.value();
    const Pack<Real> g = grads.value() * Pack<Real>(row.c.grad_factor);
    moments.assign(stored_moments.value());
    moments.end_decay(g);
    direction = Rule::advance(row.c.factors, moments, weights, g);
  }

  const WeightsAt<Operands<Rule, Variant>, Window> stored_weights;
  Pack<Real> weights, direction;
  typename Format::Value moments;
};

// The whole update of an element-wise rule.
template <class Rule, class Variant, class Span>
FUSEDOPT_INLINE void update_pass(const Operands<Rule, Variant>& row, const Span& span) {
  using At = Advanced<Rule, Variant, decltype(span[0])>;
  typename At::Format::Value moments[Span::kWindows];
  for (int i = 0; i < Span::kWindows; ++i) {
    const At at(row, span[i]);
    at.stored_weights.store(descend(at.weights, row.c.lr, at.direction));
    moments[i].assign(at.moments);
  }
  At::Format::store(row, span, moments);
}

// Advances the moments, and writes the direction out.
template <class Rule, class Variant, class Span>
FUSEDOPT_INLINE void direct_pass(const Operands<Rule, Variant>& row, const Span& span) {
  using Real = typename Variant::Real;
  using Window = decltype(span[0]);
  using Format = MomentsAt<Rule, Variant, Window>;
  typename Format::Value moments[Span::kWindows];
  for (int i = 0; i < Span::kWindows; ++i) {
    const Fetched<Real, Window> grads(span[i], row.grad);
    moments[i].assign(Format(row, span[i]).value());
    const Pack<Real> g = grads.value() * Pack<Real>(row.c.grad_factor);
    moments[i].end_decay(g);
    store(span[i], row.param, Rule::direct(row.c.factors, moments[i], g), {false, Bits(0)});
  }
  Format::store(row, span, moments);
}

template <class Rule, class Variant, class Span>
FUSEDOPT_INLINE void elementwise_pass(const Operands<Rule, Variant>& row, const Span& span) {
  if constexpr (kOnlyDirects<Rule>) {
    direct_pass(row, span);
  } else {
    update_pass(row, span);
  }
}

template <class Real>
struct Measured {
  Pack<Real> weights, direction;  // Zero past the end of the row.
};

// The first half of a layer-wise rule: advances the moments, and yields what the norms are of.
template <class Rule, class Variant, class Window>
FUSEDOPT_INLINE Measured<typename Variant::Real> measure_pass(const Operands<Rule, Variant>& row,
                                                              const Window& window) {
  using At = Advanced<Rule, Variant, Window>;
  const At at(row, window);
  typename At::Format::Value moments[] = {at.moments};
  // The direction is from the moments as apply_pass will have them: as stored here, or, since
  // 8-bit ones are too coarse for that, advanced once more.
  if constexpr (!Variant::kCoded) At::Format::store(row, window, moments);
  auto direction = Rule::direction(row.c.factors, moments[0], at.weights);
  FUSEDOPT_UNROLL
  for (int lane = 0; lane < kLanes; ++lane) {
    if (!window.has(lane)) direction.set(lane, 0);  // It is 0 / 0 there if eps is 0.
  }
  return {at.weights, direction};
}

// The second half, once the trust ratio is in lr. Recomputing the direction moves as many bytes as
// writing it out and reading it back would, and needs no scratch.
template <class Rule, class Variant, class Span>
FUSEDOPT_INLINE void apply_pass(const Operands<Rule, Variant>& row, const Span& span) {
  if constexpr (Variant::kCoded) {
    update_pass(row, span);
  } else {
    const WeightsAt weights(row, span[0]);
    const MomentsAt<Rule, Variant, decltype(span[0])> moments(row, span[0]);
    const auto p = weights.value();
    weights.store(descend(p, row.c.lr, Rule::direction(row.c.factors, moments.value(), p)));
  }
}

// For the gradient norm. Unscaling comes first, or a large loss scale could overflow the squares.
template <class Real, class Window>
FUSEDOPT_INLINE Pack<Real> unscaled(const Window& window, const Array& grad, Real inverse_scale) {
  return Fetched<Real, Window>(window, grad).value() * Pack<Real>(inverse_scale);
}

// Between the halves: finds a row's trust ratio from its sums, reports it, and returns the step
// size that includes it.
template <class Rule, class Real>
FUSEDOPT_INLINE Real layer_rate(const Coefficients<Rule, Real>& c, uint32_t index,
                                Squares<double> squares, float* trust_ratios) {
  const double ratio = Rule::trust_ratio(c.factors, squares);
  if (trust_ratios) trust_ratios[index] = float(ratio);
  return Real(c.lr * ratio);
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
