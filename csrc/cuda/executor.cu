// Runs a step on one GPU: upload, [gradient norm], prepare, and then each batch's kernels. Nothing
// here waits for the device, and the number of launches does not depend on the number of tensors.
#include <algorithm>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "core/executor.h"
#include "core/rules.h"
#include "core/variants.h"
#include "cuda/kernels/elementwise.cuh"
#include "cuda/kernels/grad_norm.cuh"
#include "cuda/kernels/prepare.cuh"
#include "cuda/kernels/resident.cuh"
#include "cuda/kernels/two_pass.cuh"
#include "cuda/kernels/upload.cuh"

namespace fusedopt::cuda {
namespace {

struct Gpu {
  DeviceLimits limits;
  uint32_t norm_blocks;  // As many as run at once.
  bool can_overlap;      // It runs code compiled for sm_90 or later, not older PTX.
};

// For the current device. Throws if no code for it was baked in.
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

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

// Byte offsets of the workspace's arrays. Those before `uploaded` are also in the staging buffer.
struct Offsets {
  Offsets(const Plan& plan, size_t partial_sum_bytes) {
    const auto take = [&](size_t bytes) {
      return std::exchange(end, end + (bytes + kVectorBytes - 1) / kVectorBytes * kVectorBytes);
    };
    rows = take(plan.row_count() * sizeof(Row));
    first_tiles = take(plan.first_tiles.size() * sizeof(uint32_t));
    groups = take(plan.work.groups.size() * sizeof(Hyper));
    dims = take(plan.work.dims.size() * sizeof(Dim));
    blocks_done = take(sizeof(uint32_t));
    uploaded = end;
    skip = take(sizeof(bool));
    coefficients = take(plan.row_count() * sizeof(AnyCoefficients));
    rendezvous = take(plan.row_count() * sizeof(Rendezvous));
    row_squares = take(plan.row_count() * sizeof(Squares<double>));
    partial_sums = take(partial_sum_bytes);
  }

  Workspace within(char* base) const {
    return {{reinterpret_cast<Row*>(base + rows), reinterpret_cast<uint32_t*>(base + first_tiles),
             reinterpret_cast<Hyper*>(base + groups), reinterpret_cast<Dim*>(base + dims)},
            reinterpret_cast<uint32_t*>(base + blocks_done),
            reinterpret_cast<bool*>(base + skip),
            reinterpret_cast<AnyCoefficients*>(base + coefficients),
            reinterpret_cast<Rendezvous*>(base + rendezvous),
            reinterpret_cast<Squares<double>*>(base + row_squares),
            base + partial_sums};
  }

  size_t rows, first_tiles, groups, dims, blocks_done, uploaded;
  size_t skip, coefficients, rendezvous, row_squares, partial_sums, end = 0;
};

template <class Rule>
class GpuExecutor final : public Executor {
 public:
  GpuExecutor(Work work, bool sharded, int device, cudaStream_t stream)
      : device_(device),
        gpu_(describe(device)),
        capturing_(is_capturing(stream)),
        // Graphs have no gaps to hide, and most drivers cannot capture an overlapped launch.
        launch_{stream, gpu_.can_overlap && !capturing_ && xenv("X_PDL", 1)},
        plan_(std::move(work), kTileSize,
              Rule::kLayerwise && !sharded ? resident_capacity(gpu_.limits) : 0),
        offsets_(plan_, partial_sum_bytes()),
        staging_(offsets_.uploaded) {
    stage(offsets_.rows, plan_.work.rows);
    stage(offsets_.first_tiles, plan_.first_tiles);
    stage(offsets_.groups, plan_.work.groups);
    stage(offsets_.dims, plan_.work.dims);
    std::memset(staging_.data() + offsets_.blocks_done, 0, sizeof(uint32_t));
  }

  size_t workspace_bytes() const override { return offsets_.end; }

  void start(void* workspace) override {
    const DeviceGuard guard(device_);
    workspace_ = offsets_.within(static_cast<char*>(workspace));
    launch_(upload_kernel, kUploadBlocks, kUploadThreads,
            reinterpret_cast<const uint4*>(staging_.data()), static_cast<uint4*>(workspace),
            uint32_t(offsets_.uploaded / sizeof(uint4)), staging_.unread_flags());
    capturing_ ? staging_.leave_to_graph(launch_.stream) : staging_.leave_to_kernel();
  }

  void sum_grad_squares(Scalar grad_scale, double* total) override {
    const DeviceGuard guard(device_);
    launch_(grad_norm_kernel, std::clamp(plan_.tile_count(), 1u, gpu_.norm_blocks), kNormThreads,
            workspace_, plan_.row_count(), plan_.tile_count(), grad_scale, total);
  }

  void update(const Control& control, Squares<double>* shard_squares) override {
    const DeviceGuard guard(device_);
    trust_ratios_ = control.trust_ratios;
    shard_squares_ = shard_squares;
    launch_(prepare_kernel, blocks_for(plan_.row_count(), kRowThreads), kRowThreads, workspace_,
            plan_.row_count(), control);
    for_each_batch([&](auto variant, const Batch& batch) { run<decltype(variant)>(batch); });
  }

  void finish_shards() override {
    if constexpr (Rule::kLayerwise) {
      const DeviceGuard guard(device_);
      for_each_batch([&](auto variant, const Batch& batch) { finish<decltype(variant)>(batch); });
    }
  }

 private:
  template <class Variant>
  void run(const Batch& batch) const {
    if constexpr (!Rule::kLayerwise) {
      launch_elementwise<Rule, Variant>(launch_, workspace_, batch);
    } else {
      if constexpr (std::is_same_v<typename Variant::Real, float>) {
        if (batch.resident && launch_resident<Rule, Variant>(launch_, gpu_.limits, workspace_,
                                                             batch, trust_ratios_)) {
          return;
        }
      }
      launch_first_pass<Rule, Variant>(launch_, workspace_, batch, shard_squares_);
      if (!shard_squares_) finish<Variant>(batch);
    }
  }

  template <class Variant>
  void finish(const Batch& batch) const {
    launch_second_pass<Rule, Variant>(launch_, workspace_, batch, shard_squares_, trust_ratios_);
  }

  template <class Visitor>
  void for_each_batch(Visitor visit) const {
    for (const Batch& batch : plan_.batches) {
      Variants::visit(batch.variant,
                      [&](auto variant) { visit(VariantFor<Rule, decltype(variant)>{}, batch); });
    }
  }

  size_t partial_sum_bytes() const {
    size_t bytes = gpu_.norm_blocks * sizeof(double);
    for (const Batch& batch : plan_.batches) {
      const size_t per_tile = batch.is_double ? sizeof(Squares<double>) : sizeof(Squares<float>);
      if (Rule::kLayerwise) bytes = std::max(bytes, batch.tile_count * per_tile);
    }
    return bytes;
  }

  template <class T>
  void stage(size_t offset, const std::vector<T>& items) {
    std::memcpy(staging_.data() + offset, items.data(), items.size() * sizeof(T));
  }

  const int device_;
  const Gpu& gpu_;
  const bool capturing_;
  const Launcher launch_;
  const Plan plan_;
  const Offsets offsets_;
  StagingBuffer staging_;
  Workspace workspace_{};
  float* trust_ratios_ = nullptr;
  Squares<double>* shard_squares_ = nullptr;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const char* rule_name, Work work, bool sharded, int device,
                                        void* stream) {
  const DeviceGuard guard(device);
  std::unique_ptr<Executor> executor;
  Rules::visit(rule_name, [&](auto rule) {
    executor = std::make_unique<GpuExecutor<decltype(rule)>>(std::move(work), sharded, device,
                                                             static_cast<cudaStream_t>(stream));
  });
  return executor;
}

void probe(int device) {
  const DeviceGuard guard(device);
  describe(device);
}

}  // namespace fusedopt::cuda
