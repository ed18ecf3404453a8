// One row as a kernel sees it: its arrays and coefficients, with the layout that its variant knows.
#pragma once

#include "kernel/array.h"
#include "kernel/coefficients.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

FUSEDOPT_INLINE const Dim* dims_at(const Dim* dims, const Layout& layout, uint32_t offset) {
  return layout.strided && offset ? dims + offset : nullptr;
}

FUSEDOPT_INLINE Array grad_of(const Row& row, const Layout& layout, const Dim* dims) {
  return {row.grad, layout.grad, dims_at(dims, layout, row.grad_dims)};
}

template <class Rule, class Variant>
struct Operands {
  using Real = typename Variant::Real;
  static constexpr int kMoments = Variant::template kMostMoments<Rule>;

  FUSEDOPT_INLINE Operands(const Row& row, const Dim* dims, const Coefficients<Rule, Real>& c)
      : c(c),
        layout(Variant::template layout<Rule>(row.layout)),
        param{row.param, layout.param, dims_at(dims, layout, row.param_dims)},
        grad(grad_of(row, layout, dims)),
        extra{row.extra, layout.extra},
        moments{row.moments[0], row.moments[1], row.moments[2]} {}

  FUSEDOPT_INLINE bool has_moment(int number) const {
    return number < Rule::kMoments || number < layout.moment_count;
  }

  template <class Window>
  FUSEDOPT_INLINE Noise noise(const Window& window) const {
    return Noise(layout.stochastic, c.noise, window);
  }

  template <class Window>
  FUSEDOPT_INLINE Rounding weight_rounding(const Window& window) const {
    if constexpr (Variant::kCoded) {
      return Noise::by_block(layout.stochastic, c.noise, window);
    } else {
      return noise(window).for_param();
    }
  }

  const Coefficients<Rule, Real>& c;
  const Layout layout;
  const Array param, grad, extra;
  void* const moments[kMostMomentArrays];
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
