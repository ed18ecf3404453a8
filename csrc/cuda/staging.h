// Pinned host buffers from which the GPU fetches each update's table.
//
// The host runs ahead of the GPU, so a buffer must stay unchanged until it has been read. The
// upload kernel says so by clearing flags in the buffer itself, which takes no event and no CUDA
// call. A captured graph reads its buffer on every replay, and owns it for as long as it lives.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace fusedopt::cuda {

constexpr int kUploadBlocks = 16;

struct StagingSlot;

class StagingBuffer {
 public:
  explicit StagingBuffer(size_t bytes);
  ~StagingBuffer();
  StagingBuffer(const StagingBuffer&) = delete;
  StagingBuffer& operator=(const StagingBuffer&) = delete;

  char* data() const;
  // One per block of the upload kernel, which clears it after its last read.
  volatile uint32_t* unread_flags() const;

  // Call one of these once the upload is in the stream. Without that the buffer is free at once.
  void leave_to_kernel();
  void leave_to_graph(cudaStream_t capturing_stream);

 private:
  StagingSlot* slot_;
  bool uploaded_ = false, captured_ = false;
};

}  // namespace fusedopt::cuda
