// What executor.cu and the rules' units call of each other. Only host code crosses between units,
// so the kernels need no relocatable device code.
#pragma once

#include "core/executor.h"
#include "cuda/launch.cuh"
#include "cuda/staging.h"
#include "cuda/workspace.h"

namespace fusedopt::cuda {

struct Gpu {
  DeviceLimits limits;
  uint32_t norm_blocks;  // As many as run at once.
  bool can_overlap;      // It runs code compiled for sm_90 or later, not older PTX.
};

// For the current device. Throws if no code for it was baked in.
const Gpu& describe(int device);

void launch_upload(const Launcher& launch, const StagingBuffer& staging, void* workspace,
                   size_t uploaded_end, size_t zeroed_end);
void launch_grad_norm(const Launcher& launch, const Gpu& gpu, const Workspace& workspace,
                      const Plan& plan, Scalar grad_scale, double* total, double* spoilt);
void launch_average(const Launcher& launch, const Workspace& workspace, const Batch& tiles,
                    bool is_dense);

// Each rule's unit defines its own, in rule_executor.cu.
template <class Rule>
std::unique_ptr<Executor> make_rule_executor(Work work, const Queue& queue);

}  // namespace fusedopt::cuda
