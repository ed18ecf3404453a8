// Turns a group's settings and a tensor's step count into the factors that the rules use. This runs
// once per tensor, in double precision, before the kernels that visit the elements.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/table.h"

namespace fusedopt {

template <class Real>
struct alignas(16) Coefficients {
  Real grad_factor;  // Unscales, clips and, under maximize, negates.
  Real l2_decay, decoupled_decay;
  Real beta1, gain1, beta2, gain2;
  Real unbias1, unbias2_root;
  Real eps_inside, eps_outside;
  Real lr;  // A layer-wise rule multiplies it by the trust ratio.
  uint32_t noise_key[2];
};

// One row's coefficients, in the precision of its arithmetic.
union AnyCoefficients {
  Coefficients<float> in_float;
  Coefficients<double> in_double;

  template <class Real>
  FUSEDOPT_INLINE Coefficients<Real>& as() {
    if constexpr (sizeof(Real) == sizeof(double)) {
      return in_double;
    } else {
      return in_float;
    }
  }
};

// A bijection that spreads every input bit over the word (the SplitMix64 finalizer).
FUSEDOPT_INLINE uint64_t scramble(uint64_t bits) {
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
  return bits ^ (bits >> 31);
}

// By squaring: counts are whole, and on a GPU pow() would be the longest chain in its kernel.
FUSEDOPT_INLINE double power(double base, uint64_t exponent) {
  double result = 1;
  for (; exponent; exponent >>= 1, base *= base) {
    if (exponent & 1) result *= base;
  }
  return result;
}

template <class Real>
FUSEDOPT_INLINE Coefficients<Real> derive(const Hyper& hyper, uint32_t index, uint64_t step,
                                          double grad_factor) {
  const double beta1 = hyper.beta1.read(), beta2 = hyper.beta2.read();
  const double unbias1 = 1 / (1 - power(beta1, step));
  const double unbias2_root = 1 / ::sqrt(1 - power(beta2, step));
  const bool in_moments = hyper.correction == Correction::kMoments;
  const bool in_step_size = hyper.correction == Correction::kStepSize;
  // Nothing that differs between data-parallel ranks, or after a restart, goes into the key.
  const uint64_t key = scramble(scramble(scramble(~hyper.seed) + index) + step);

  Coefficients<Real> c;
  c.grad_factor = Real(hyper.maximize ? -grad_factor : grad_factor);
  c.l2_decay = Real(hyper.decoupled ? 0 : hyper.weight_decay);
  c.decoupled_decay = Real(hyper.decoupled ? hyper.weight_decay : 0);
  c.beta1 = Real(beta1);
  c.gain1 = Real(hyper.grad_averaging ? 1 - beta1 : 1);
  c.beta2 = Real(beta2);
  c.gain2 = Real(1 - beta2);
  c.unbias1 = Real(in_moments ? unbias1 : 1);
  c.unbias2_root = Real(in_moments ? unbias2_root : 1);
  c.eps_inside = Real(hyper.eps_inside_sqrt ? hyper.eps : 0);
  c.eps_outside = Real(hyper.eps_inside_sqrt ? 0 : hyper.eps);
  c.lr = Real(hyper.lr.read() * (in_step_size ? unbias1 / unbias2_root : 1));
  c.noise_key[0] = uint32_t(key);
  c.noise_key[1] = uint32_t(key >> 32);
  return c;
}

// Fills row r's coefficients. Returns whether the step is skipped, and advances the count if not.
// Only this function touches a count, and only once, so no kernel can race on it.
FUSEDOPT_INLINE bool prepare_row(const Table& table, uint32_t r, const Control& control,
                                 AnyCoefficients& out) {
  const Row row = table.rows[r];
  const Hyper hyper = table.groups[row.group];
  const double count = row.step ? *row.step + 1.0 : hyper.step.read();

  bool skip = control.found_inf.read() != 0;
  double grad_factor = 1 / control.grad_scale.read();
  if (control.grad_squares) {
    const double norm = ::sqrt(*control.grad_squares);
    const double clip = hyper.max_grad_norm / (norm + 1e-6);
    skip = skip || !(norm < HUGE_VAL);
    if (clip < 1) grad_factor *= clip;
    if (r == 0 && control.grad_norm) *control.grad_norm = float(norm);
  }

  if (row.step && !skip) *row.step = float(count);
  if (control.trust_ratios) control.trust_ratios[row.index] = 1;  // Stands if it is not updated.
  const uint64_t step = count >= 1 ? uint64_t(count) : 1;
  if (row.layout.needs_double()) {
    out.in_double = derive<double>(hyper, row.index, step, grad_factor);
  } else {
    out.in_float = derive<float>(hyper, row.index, step, grad_factor);
  }
  return skip;
}

}  // namespace fusedopt
