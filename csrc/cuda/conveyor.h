// Carries state between pinned host memory and a dock on the GPU, in both directions at once.
//
//   inbound stream    waits until a bay is free, and fills it
//   caller's stream   waits for that, and runs the kernel
//   outbound stream   waits for that, writes the bay back, and frees it
//
// State depends on no gradient, so the inbound stream can run ahead of the caller's: by a whole
// dock, if the host has queued that much.
#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <type_traits>
#include <vector>

#include "core/chunks.h"
#include "core/executor.h"

namespace fusedopt::cuda {

class Conveyor final : public HostLink {
 public:
  Conveyor(int device, void* dock, size_t bytes);
  ~Conveyor() override;

  Bays& bays() { return bays_; }

  // Kernels that are launched on `stream` between these two find the chunk in its bay.
  void bring(const Chunk& chunk, cudaStream_t stream);
  void take_back(const Chunk& chunk, Arrays written, cudaStream_t stream);

  // What is brought from now on has all that was taken back so far.
  void fence();
  void drain() override;

 private:
  template <class Handle>
  using Owned = std::unique_ptr<std::remove_pointer_t<Handle>, cudaError_t (*)(Handle)>;

  static Owned<cudaStream_t> new_stream();
  static Owned<cudaEvent_t> new_event();
  void follow(cudaStream_t follower, cudaStream_t leader);

  const int device_;
  Bays bays_;
  const Owned<cudaStream_t> inbound_, outbound_;
  const Owned<cudaEvent_t> handover_;
  std::vector<Owned<cudaEvent_t>> freed_;  // Per bay.
};

}  // namespace fusedopt::cuda
