// Undoing a float32 step of AdamW, for DeepSpeed's adam_rollback. kernel/rollback.h has the
// formula.
#pragma once

#include <cstdint>

namespace fusedopt {

struct Rollback {
  // Contiguous arrays on the host.
  float* param;
  const float* grad;
  float *exp_avg, *exp_avg_sq;
  int64_t length;

  double count, lr, beta1, beta2, eps, weight_decay;  // Those of the step.
};

namespace cpu {

void roll_back(const Rollback& rollback, int threads);

}  // namespace cpu
}  // namespace fusedopt
