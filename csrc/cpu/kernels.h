// The CPU kernels. kernels.cpp is compiled once per instruction set.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/plan.h"
#include "core/rollback.h"

namespace fusedopt::cpu {

constexpr int64_t kTileSize = 16384;

// With fewer than four tiles to take, a thread is not worth waking.
constexpr int threads_for(int64_t elements, int most) {
  return static_cast<int>(std::min<int64_t>(most, elements / (4 * kTileSize)));
}

struct Run {
  int64_t begin, end;
};

// A run of one row's elements.
struct Tile {
  const Row& row;
  const Dim* dims;
  AnyCoefficients& coefficients;
  Run run;
};

using Pass = void (*)(const Tile&);

// For one rule and variant. An element-wise rule has `update`; a layer-wise one has the rest.
struct BatchKernels {
  Pass update;
  Squares<double> (*measure)(const Tile&);
  void (*settle)(const Row&, AnyCoefficients&, Squares<double>, float* trust_ratios);
  Pass apply;
};

struct RuleKernels {
  Plan::FindVariant variant_of;
  BatchKernels (*for_variant)(uint8_t position);
  bool (*prepare_row)(const Table&, uint32_t row, const Control&, AnyCoefficients&);
};

struct Kernels {
  RuleKernels (*for_rule)(const char* name);
  double (*grad_squares)(const Tile&, double inverse_scale);
  void (*average)(const Tile&, const Table&, uint32_t row);
  void (*roll_back)(const Rollback&, Run);
};

extern const Kernels on_baseline_kernels, on_avx2_kernels, on_avx512_kernels, on_neon_kernels;

// Those of the best instruction set that this CPU has and FUSEDOPT_CPU_ISA allows.
const Kernels& best_kernels();

}  // namespace fusedopt::cpu
