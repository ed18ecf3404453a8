// Turns a group's numbers and a tensor's count into the factors that its rule uses. This runs once
// per tensor, in double precision, before the kernels that visit the elements.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/table.h"
#include "kernel/rounding.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class Rule, class Real>
struct alignas(16) Coefficients {
  Real grad_factor;  // Unscales, clips and, under maximize, negates.
  Real lr;           // A layer-wise rule multiplies it by the trust ratio.
  typename Rule::template Factors<Real> factors;
  NoiseKey noise;
  uint32_t skip;  // Anything but zero leaves the row as it is.
};

template <class Rule, class Real>
FUSEDOPT_INLINE Coefficients<Rule, Real>& coefficients_in(AnyCoefficients& room) {
  static_assert(sizeof(Coefficients<Rule, Real>) <= sizeof(room));
  return reinterpret_cast<Coefficients<Rule, Real>&>(room);
}

template <class Rule, class Real>
FUSEDOPT_INLINE void derive(const typename Rule::Numbers& numbers, double lr, uint64_t count,
                            double grad_factor, NoiseKey noise, bool skip, AnyCoefficients& out) {
  const auto factors = Rule::template derive<Real>(numbers, count, lr);
  // Field by field: assigned whole, nvcc stores LAMB's a byte at a time.
  auto& c = coefficients_in<Rule, Real>(out);
  c.grad_factor = Real(grad_factor), c.lr = Real(lr), c.factors = factors;
  c.noise = noise, c.skip = skip;
}

// A write to the host would hold up the next kernel, so steps that go ahead leave no mark. They
// show as a gap in the numbers.
FUSEDOPT_INLINE void note_skip(volatile Skips& skips, uint64_t step) {
  if (step && step == skips.latest) return;  // Inside backward a step has several updates.
  skips.total = skips.total + 1;
  if (!step) return;
  skips.in_a_row = step == skips.latest + 1 ? skips.in_a_row + 1 : 1;
  skips.latest = step;
}

FUSEDOPT_INLINE double count_of(const Row& row) {
  return row.count_dtype == DType::kFloat64 ? *static_cast<const double*>(row.count)
                                            : *static_cast<const float*>(row.count);
}

FUSEDOPT_INLINE void set_count(const Row& row, double count) {
  if (row.count_dtype == DType::kFloat64) {
    *static_cast<double*>(row.count) = count;
  } else {
    *static_cast<float*>(row.count) = float(count);
  }
}

// Fills row r's coefficients. Returns whether the row is skipped, and advances its count if not.
// Only this function touches a count, and only once, so no kernel can race on it.
template <class Rule>
FUSEDOPT_INLINE bool prepare_row(const Table& table, uint32_t r, const Control& control,
                                 AnyCoefficients& out) {
  const Row row = table.rows[r];
  const Group& group = table.groups[row.group];
  const SharedNumbers shared = group.shared();
  const auto numbers = group.own<Rule>();
  const double lr = group.lr.read();
  const double next_count = (row.count ? count_of(row) : 0) + shared.count;

  bool skip = control.found_inf.read() != 0;
  double grad_factor = (shared.maximize ? -1 : 1) / control.grad_scale.read();
  if (control.grad_squares) {
    const double norm = ::sqrt(*control.grad_squares);
    const double clip = shared.max_grad_norm / (norm + 1e-6);
    const bool is_finite = norm < HUGE_VAL;
    skip = skip || (control.spoilt ? control.spoilt[row.index] != 0 : !is_finite);
    if (clip < 1) grad_factor *= clip;
    if (r == 0 && control.grad_norm) *control.grad_norm = float(norm);
    if (r == 0 && control.skips && !is_finite) note_skip(*control.skips, control.step);
  }

  const uint64_t count = next_count >= 1 ? uint64_t(::fmin(next_count, 0x1p63)) : 1;
  const NoiseKey noise = NoiseKey::of(group.seed, row.index, count);
  if (row.layout.needs_double()) {
    derive<Rule, double>(numbers, lr, count, grad_factor, noise, skip, out);
  } else {
    derive<Rule, float>(numbers, lr, count, grad_factor, noise, skip, out);
  }
  if (row.count && !skip) set_count(row, next_count);
  if (control.trust_ratios) control.trust_ratios[row.index] = 1;  // Stands if it has no elements.
  return skip;
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
