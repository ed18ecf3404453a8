// The list of the formats of weights. Each is open to every rule, on every processor, by being
// named here.
#pragma once

#include "kernel/weights/byte_remainder.h"
#include "kernel/weights/master.h"
#include "kernel/weights/mirror.h"
#include "kernel/weights/remainder.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// Calls visit(Format{}) and returns true, unless the weights are plain.
template <class Visitor>
FUSEDOPT_INLINE bool visit_format(Weights weights, Visitor visit) {
  if (weights == Weights::kPlain) return false;
  if (weights == Weights::kRemainder) return visit(Remainder{}), true;
  if (weights == Weights::kByteRemainder) return visit(ByteRemainder{}), true;
  if (weights == Weights::kMaster) return visit(Master{}), true;
  return visit(Mirror{}), true;
}

// One window of a row's weights. Making it starts the loads.
template <class Operands, class Window>
class WeightsAt {
 public:
  using Real = typename Operands::Real;

  FUSEDOPT_INLINE WeightsAt(const Operands& row, const Window& window)
      : row_(row), window_(window), param_(window, row.param), extra_() {
    const Weights format = row.layout.weights;
    if (format != Weights::kPlain && format != Weights::kMirror) {
      extra_ = fetch_bits<true>(window, row.extra);
    }
  }

  FUSEDOPT_INLINE Pack<Real> value() const {
    Pack<float> joined(0);
    const bool is_split = visit_format(row_.layout.weights, [&](auto format) FUSEDOPT_LAMBDA {
      joined = format.join({param_.bits(), bits_of<true>(extra_, row_.extra.dtype)});
    });
    return is_split ? convert<Real>(joined) : param_.value();
  }

  FUSEDOPT_INLINE void store(Pack<Real> weights) const {
    const Rounding rounding = row_.weight_rounding(window_);
    Stored stored{Bits(0), Bits(0)};
    const bool is_split = visit_format(row_.layout.weights, [&](auto format) FUSEDOPT_LAMBDA {
      stored = format.split(convert<float>(weights), row_.extra.dtype, rounding);
    });
    if (!is_split) return void(fusedopt::store(window_, row_.param, weights, rounding));
    store_bits(window_, row_.param, stored.param);
    store_bits<true>(window_, row_.extra, stored.extra);
  }

 private:
  const Operands& row_;
  const Window window_;
  const Fetched<Real, Window> param_;
  Raw extra_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
