// Runs an update on one GPU: upload, [gradient norm], prepare, and then each batch's kernels.
// Nothing here waits for the device. The number of launches does not depend on the number of
// tensors, though state on the host takes one for each chunk.
//
// CMake compiles this file once for each rule in kernel/rules.h, which it names in FUSEDOPT_RULE.
#include <utility>

#include "cuda/conveyor.h"
#include "cuda/executor.cuh"
#include "cuda/graphs.h"
#include "cuda/kernels/elementwise.cuh"
#include "cuda/kernels/prepare.cuh"
#include "cuda/kernels/resident.cuh"
#include "cuda/kernels/two_pass.cuh"
#include "cuda/workspace_layout.h"
#include "kernel/rules.h"

namespace fusedopt::cuda {
namespace {

template <class Rule>
class GpuExecutor final : public Executor {
 public:
  GpuExecutor(Work work, const Queue& queue)
      : device_(queue.device),
        gpu_(describe(device_)),
        capturing_(is_capturing(static_cast<cudaStream_t>(queue.stream))),
        // Graphs have no gaps to hide, and most drivers cannot capture an overlapped launch.
        launch_{static_cast<cudaStream_t>(queue.stream), gpu_.can_overlap && !capturing_},
        plan_(std::move(work), Rule::Variants::template find<Rule>, kTileSize,
              Rule::kLayerwise && queue.exclusive && !queue.link
                  ? resident_capacity<Rule>(gpu_.limits)
                  : 0),
        conveyor_(static_cast<Conveyor*>(queue.link)),
        chunks_(conveyor_ ? Chunks(plan_, kTileSize, conveyor_->bays()) : Chunks()),
        layout_(plan_, chunks_, Rule::kLayerwise, gpu_.norm_blocks),
        staging_(layout_.uploaded()) {
    layout_.stage(plan_, chunks_, staging_.data());
  }

  size_t workspace_bytes() const override { return layout_.size(); }

  void start(void* workspace) override {
    const DeviceGuard guard(device_);
    workspace_ = layout_.within(static_cast<char*>(workspace));
    launch_upload(launch_, staging_, workspace, layout_.uploaded(), layout_.zeroed());
    capturing_ ? staging_.leave_to_graph(launch_.stream) : staging_.leave_to_kernel();
  }

  void sum_grad_squares(Scalar grad_scale, double* total, double* spoilt) override {
    const DeviceGuard guard(device_);
    launch_grad_norm(launch_, gpu_, workspace_, plan_, grad_scale, total, spoilt);
  }

  void update(const Control& control, Squares<double>* shard_squares) override {
    const DeviceGuard guard(device_);
    trust_ratios_ = control.trust_ratios;
    shard_squares_ = shard_squares;
    launch_(prepare_kernel<Rule>, blocks_for(plan_.row_count(), kRowThreads), kRowThreads,
            workspace_, plan_.row_count(), control);
    if (control.only_counts) return;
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
      with_state(batch, kAllArrays, [&](const Workspace& workspace, const Batch& tiles) {
        launch_elementwise<Rule, Variant>(launch_, workspace, tiles);
        average<Variant>(workspace, tiles);
      });
    } else {
      if constexpr (Variant::kFixed && !Variant::kCoded) {
        if (batch.resident && launch_resident<Rule, Variant>(launch_, gpu_.limits, workspace_,
                                                             batch, trust_ratios_)) {
          return average<Variant>(workspace_, batch);
        }
      }
      const Arrays written = Variant::kCoded ? kNoArrays : kMomentArrays;
      with_state(batch, written, [&](const Workspace& workspace, const Batch& tiles) {
        launch_measure<Rule, Variant>(launch_, workspace, batch, tiles);
      });
      launch_sum<typename Variant::Real>(launch_, workspace_, batch, shard_squares_);
      if (!shard_squares_) finish<Variant>(batch);
    }
  }

  template <class Variant>
  void finish(const Batch& batch) const {
    launch_settle<Rule, typename Variant::Real>(launch_, workspace_, batch, shard_squares_,
                                                trust_ratios_);
    if (conveyor_) conveyor_->fence();
    const Arrays written = Variant::kCoded ? kAllArrays : kWeightArrays;
    with_state(batch, written, [&](const Workspace& workspace, const Batch& tiles) {
      launch_apply<Rule, Variant>(launch_, workspace, tiles);
      average<Variant>(workspace, tiles);
    });
  }

  template <class Variant>
  void average(const Workspace& workspace, const Batch& tiles) const {
    if (tiles.averages) launch_average(launch_, workspace, tiles, Variant::kDense);
  }

  // Calls launch(workspace, tiles) with the tiles' state on the GPU: for the whole batch, or, if
  // that state lives on the host, for one chunk after another.
  template <class Launch>
  void with_state(const Batch& batch, Arrays written, Launch launch) const {
    if (!conveyor_) return launch(workspace_, batch);
    for (const Chunk& chunk : chunks_.chunks) {
      if (&plan_.batches[chunk.batch] != &batch) continue;
      Workspace redirected = workspace_;
      redirected.table.rows = workspace_.chunk_rows + chunk.first_copy - chunk.tiles.first_row;
      conveyor_->bring(chunk, launch_.stream);
      launch(redirected, chunk.tiles);
      conveyor_->take_back(chunk, written, launch_.stream);
    }
  }

  template <class Visitor>
  void for_each_batch(Visitor visit) const {
    for (const Batch& batch : plan_.batches) {
      Rule::Variants::visit(batch.variant, [&](auto variant) { visit(variant, batch); });
    }
  }

  const int device_;
  const Gpu& gpu_;
  const bool capturing_;
  const Launcher launch_;
  const Plan plan_;
  Conveyor* const conveyor_;
  const Chunks chunks_;
  const WorkspaceLayout layout_;
  StagingBuffer staging_;
  Workspace workspace_{};
  float* trust_ratios_ = nullptr;
  Squares<double>* shard_squares_ = nullptr;
};

}  // namespace

// nvcc names a unit's private symbols after its first function that is no template. Without one it
// takes its process ID, and no two builds would be the same.
void name_the_unit(FUSEDOPT_RULE) {}

template <>
std::unique_ptr<Executor> make_rule_executor<FUSEDOPT_RULE>(Work work, const Queue& queue) {
  return std::make_unique<GpuExecutor<FUSEDOPT_RULE>>(std::move(work), queue);
}

}  // namespace fusedopt::cuda
