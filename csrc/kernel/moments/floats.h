// Each moment in an array of floats.
#pragma once

#include "kernel/array.h"
#include "kernel/moments/moments.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class Operands, class Window>
class FloatMoments {
 public:
  using Real = typename Operands::Real;
  using Value = Moments<Real, Operands::kMoments>;

  FUSEDOPT_INLINE FloatMoments(const Operands& row, const Window& window) : row_(row) {
    FUSEDOPT_UNROLL
    for (int i = 0; i < Value::kCount; ++i) {
      using Array = Fetched<Real, Window>;
      fetched_[i] = row.has_moment(i) ? Array(window, array(row, i)) : i ? fetched_[0] : Array();
    }
  }

  FUSEDOPT_INLINE Value value() const {
    Value moments{{}, row_.has_moment(Value::kCount - 1)};
    FUSEDOPT_UNROLL
    for (int i = 0; i < Value::kCount; ++i) {
      if (row_.has_moment(i)) moments[i] = fetched_[i].value();
    }
    return moments;
  }

  // Leaves them as they were rounded.
  template <class Span>
  FUSEDOPT_INLINE static void store(const Operands& row, const Span& span, Value (&moments)[1]) {
    const Noise noise = row.noise(span[0]);
    FUSEDOPT_UNROLL
    for (int i = 0; i < Value::kCount; ++i) {
      if (!row.has_moment(i)) break;
      moments[0][i] = fusedopt::store(span[0], array(row, i), moments[0][i], noise.for_moment(i));
    }
  }

 private:
  FUSEDOPT_INLINE static Array array(const Operands& row, int number) {
    return {row.moments[number], row.layout.moments};
  }

  const Operands& row_;
  Fetched<Real, Window> fetched_[Value::kCount ? Value::kCount : 1];
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
