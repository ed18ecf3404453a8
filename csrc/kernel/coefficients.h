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
};

template <class Rule, class Real>
FUSEDOPT_INLINE Coefficients<Rule, Real>& coefficients_in(AnyCoefficients& room) {
  static_assert(sizeof(Coefficients<Rule, Real>) <= sizeof(room));
  return reinterpret_cast<Coefficients<Rule, Real>&>(room);
}

template <class Rule, class Real>
FUSEDOPT_INLINE void derive(const typename Rule::Numbers& numbers, double lr, uint64_t count,
                            double grad_factor, NoiseKey noise, AnyCoefficients& out) {
  const auto factors = Rule::template derive<Real>(numbers, count, lr);
  // Field by field: assigned whole, nvcc stores LAMB's a byte at a time.
  auto& c = coefficients_in<Rule, Real>(out);
  c.grad_factor = Real(grad_factor), c.lr = Real(lr), c.factors = factors, c.noise = noise;
}

// A write to the host would hold up the next kernel, so updates that go ahead leave no mark. They
// show in the count: a tensor's own stands still during skips, and a group's may go on by one.
FUSEDOPT_INLINE void note_skip(volatile Skips& skips, double count, bool is_own) {
  const double since = count - skips.latest_count;
  skips.in_a_row = since == 0 || (since == 1 && !is_own) ? skips.in_a_row + 1 : 1;
  skips.total = skips.total + 1;
  skips.latest_count = count;
}

// Fills row r's coefficients. Returns whether the update is skipped, and advances the count if not.
// Only this function touches a count, and only once, so no kernel can race on it.
template <class Rule>
FUSEDOPT_INLINE bool prepare_row(const Table& table, uint32_t r, const Control& control,
                                 AnyCoefficients& out) {
  const Row row = table.rows[r];
  const Group& group = table.groups[row.group];
  const SharedNumbers shared = group.shared();
  const auto numbers = group.own<Rule>();
  const double lr = group.lr.read();
  const double next_count = row.count ? *row.count + 1.0 : shared.count;

  bool skip = control.found_inf.read() != 0;
  double grad_factor = (shared.maximize ? -1 : 1) / control.grad_scale.read();
  if (control.grad_squares) {
    const double norm = ::sqrt(*control.grad_squares);
    const double clip = shared.max_grad_norm / (norm + 1e-6);
    skip = skip || !(norm < HUGE_VAL);
    if (clip < 1) grad_factor *= clip;
    if (r == 0 && control.grad_norm) *control.grad_norm = float(norm);
    if (r == 0 && control.skips && !(norm < HUGE_VAL))
      note_skip(*control.skips, next_count, row.count);
  }

  const uint64_t count = next_count >= 1 ? uint64_t(::fmin(next_count, 0x1p63)) : 1;
  const NoiseKey noise = NoiseKey::of(group.seed, row.index, count);
  if (row.layout.needs_double()) {
    derive<Rule, double>(numbers, lr, count, grad_factor, noise, out);
  } else {
    derive<Rule, float>(numbers, lr, count, grad_factor, noise, out);
  }
  if (row.count && !skip) *row.count = float(next_count);
  if (control.trust_ratios) control.trust_ratios[row.index] = 1;  // Stands if it is not updated.
  return skip;
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
