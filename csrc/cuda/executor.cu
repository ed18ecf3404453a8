// The unit with the kernels that all rules share, and the way into each rule's own unit.
#include <algorithm>
#include <map>
#include <mutex>
#include <utility>

#include "cuda/executor.cuh"
#include "cuda/kernels/average.cuh"
#include "cuda/kernels/grad_norm.cuh"
#include "cuda/kernels/upload.cuh"
#include "kernel/rules.h"

namespace fusedopt::cuda {

const Gpu& describe(int device) {
  static std::mutex mutex;
  static std::map<int, Gpu> known;
  const std::lock_guard lock(mutex);
  if (const auto found = known.find(device); found != known.end()) return found->second;
  cudaFuncAttributes kernel;
  check(cudaFuncGetAttributes(&kernel, grad_norm_kernel));
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, grad_norm_kernel, kNormThreads, 0));
  const DeviceLimits limits = query_limits(device);
  return known[device] = {limits, uint32_t(blocks * limits.multiprocessors),
                          kernel.ptxVersion >= 90};
}

void launch_upload(const Launcher& launch, const StagingBuffer& staging, void* workspace,
                   size_t uploaded_end, size_t zeroed_end) {
  launch(upload_kernel, kUploadBlocks, kUploadThreads,
         reinterpret_cast<const uint4*>(staging.data()), static_cast<uint4*>(workspace),
         uint32_t(uploaded_end / sizeof(uint4)), uint32_t(zeroed_end / sizeof(uint4)),
         staging.unread_flags());
}

void launch_grad_norm(const Launcher& launch, const Gpu& gpu, const Workspace& workspace,
                      const Plan& plan, Scalar grad_scale, double* total, double* spoilt) {
  launch(grad_norm_kernel, std::clamp(plan.tile_count(), 1u, gpu.norm_blocks), kNormThreads,
         workspace, plan.row_count(), plan.tile_count(), grad_scale, total, spoilt);
}

void launch_average(const Launcher& launch, const Workspace& workspace, const Batch& tiles,
                    bool is_dense) {
  const auto kernel = is_dense          ? average_kernel<Dense>
                      : tiles.is_double ? average_kernel<Any<double>>
                                        : average_kernel<Any<float>>;
  launch(kernel, tiles.tile_count * kBlocksPerTile, kElementwiseThreads, workspace, tiles);
}

std::unique_ptr<Executor> make_executor(const char* rule_name, Work work, const Queue& queue) {
  const DeviceGuard guard(queue.device);
  std::unique_ptr<Executor> executor;
  Rules::visit(rule_name, [&](auto rule) {
    executor = make_rule_executor<decltype(rule)>(std::move(work), queue);
  });
  return executor;
}

void probe(int device) {
  const DeviceGuard guard(device);
  describe(device);
}

}  // namespace fusedopt::cuda
