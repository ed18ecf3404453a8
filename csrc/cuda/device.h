// Errors, the current device, and what the kernels need to know of a GPU.
#pragma once

#include <cuda_runtime_api.h>

namespace fusedopt::cuda {

// Throws std::runtime_error with CUDA's description.
void check(cudaError_t status);

// Makes a device current, and puts back exactly what was current before.
class DeviceGuard {
 public:
  explicit DeviceGuard(int device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  void* previous_context_ = nullptr;
  bool switched_ = false;
};

// While any thread captures a graph, CUDA answers a wait or an allocation by ruining that capture.
// This declares that the calls of this thread have nothing to do with it.
class BesideCaptures {
 public:
  BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~BesideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  BesideCaptures(const BesideCaptures&) = delete;
  BesideCaptures& operator=(const BesideCaptures&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

struct DeviceLimits {
  int multiprocessors;
  int shared_bytes_per_multiprocessor;
  int shared_bytes_per_block;  // With the opt-in.
  int reserved_bytes_per_block;
  bool cooperative;
};

DeviceLimits query_limits(int device);

}  // namespace fusedopt::cuda
