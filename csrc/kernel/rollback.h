// The inverse of AdamW's step number t, with bias correction:
//
//   p <- (p + lr * m / (1 - beta1^t) / (sqrt(v / (1 - beta2^t)) + eps)) / (1 - lr * weight_decay)
//   m <- (m - (1 - beta1) * g) / beta1
//   v <- max(0, (v - (1 - beta2) * g^2) / beta2)
//
// As in DeepSpeed, a weight that does not come out finite becomes 0.
#pragma once

#include <cmath>

#include "core/rollback.h"
#include "kernel/arithmetic.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

class Undoer {
 public:
  FUSEDOPT_INLINE explicit Undoer(const Rollback& r)
      : r_(r),
        step_size_(float(r.lr / (1 - ::pow(r.beta1, r.count)))),
        unbias2_root_(float(1 / ::sqrt(1 - ::pow(r.beta2, r.count)))),
        eps_(float(r.eps)),
        undo_decay_(float(1 / (1 - r.lr * r.weight_decay))),
        loss1_(float(r.beta1 - 1)),
        undo1_(float(1 / r.beta1)),
        loss2_(float(r.beta2 - 1)),
        undo2_(float(1 / r.beta2)) {}

  template <class Window>
  FUSEDOPT_INLINE void pass(Window window) const {
    const P zero(0), g = load(window, r_.grad);
    const P m = load(window, r_.exp_avg), v = load(window, r_.exp_avg_sq);
    const P update = m / mad(root(v), unbias2_root_, eps_);
    const P p = mad(step_size_, update, load(window, r_.param)) * undo_decay_;
    const P earlier_v = mad(loss2_ * g, g, v) * undo2_;
    store(window, r_.param, select(P(INFINITY) > magnitude(p), p, zero));
    store(window, r_.exp_avg, mad(loss1_, g, m) * undo1_);
    store(window, r_.exp_avg_sq, select(zero > earlier_v, zero, earlier_v));  // NaN stays.
  }

 private:
  using P = Pack<float>;

  template <class Window>
  FUSEDOPT_INLINE static P load(Window window, const float* array) {
    window.prefetch(array, sizeof(float));
    return bit_cast<float>(window.load(reinterpret_cast<const uint32_t*>(array)));
  }

  template <class Window>
  FUSEDOPT_INLINE static void store(Window window, float* array, P values) {
    window.store(reinterpret_cast<uint32_t*>(array), bit_cast<uint32_t>(values));
  }

  const Rollback r_;
  const P step_size_, unbias2_root_, eps_, undo_decay_, loss1_, undo1_, loss2_, undo2_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
