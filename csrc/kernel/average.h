// The moving average of the weights, as a pass of its own after any rule's:
//
//   a <- a + (1 - ema_decay) * (p - a)
//
// p is the weight as it was stored, with the low bits of any master weights.
#pragma once

#include "kernel/operands.h"
#include "kernel/weights.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// 1 - ema_decay, or 0 for a row whose average stays as it is.
FUSEDOPT_INLINE float average_gain(const Table& table, uint32_t r, bool is_skipped) {
  const Row& row = table.rows[r];
  return row.average && !is_skipped ? float(1 - table.groups[row.group].shared().ema_decay) : 0;
}

// The variant is Dense or Any.
template <class Variant>
class Averager {
 public:
  using Real = typename Variant::Real;

  FUSEDOPT_INLINE Averager(const Row& row, const Dim* dims, float gain)
      : layout(row.layout),
        param{row.param, layout.param,
              Variant::kDense ? nullptr : dims_at(dims, layout, row.param_dims)},
        extra{row.extra, layout.extra},
        average_{row.average, DType::kFloat32},
        gain_(gain) {}

  template <class Window>
  FUSEDOPT_INLINE void pass(const Window& window) const {
    using P = Pack<float>;
    const WeightsAt weights(*this, window);
    const P a = Fetched<float, Window>(window, average_).value();
    const P p = convert<float>(weights.value()), gap = p - a;
    // From the nearer end, so that a decay of 0 gives the weights exactly.
    const P moved = gain_ < 0.5f ? mad(P(gain_), gap, a) : mad(P(gain_ - 1), gap, p);
    // An infinite weight, such as a mask's, would otherwise have the average inf - inf.
    const P result = select(gap - gap == P(0), moved, p);
    store_as<uint32_t>(window, average_, bit_cast<uint32_t>(result));
  }

  // What WeightsAt reads.
  const Layout layout;
  const Array param, extra;

 private:
  const Array average_;
  const float gain_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
