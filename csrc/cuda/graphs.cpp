#include "cuda/graphs.h"

#include "core/executor.h"
#include "cuda/device.h"

namespace fusedopt::cuda {

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status));
  return status != cudaStreamCaptureStatusNone;
}

void when_graph_ends(cudaStream_t stream, void (*release)(void*), void* resource) {
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
#if CUDART_VERSION >= 12000
  const cudaError_t found = cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph);
#else
  const cudaError_t found = cudaStreamGetCaptureInfo_v2(stream, &status, nullptr, &graph);
#endif
  if (found == cudaErrorCallRequiresNewerDriver) return;
  check(found);
  cudaUserObject_t owner;
  check(cudaUserObjectCreate(&owner, resource, release, 1, cudaUserObjectNoDestructorSync));
  check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove));
}

// The flag is never freed, since either side may be the last to look at it.
const volatile uint32_t* watch_graph(int device, void* stream) {
  const DeviceGuard guard(device);
  uint32_t* const alive = new uint32_t(1);
  const auto clear = [](void* flag) { *static_cast<volatile uint32_t*>(flag) = 0; };
  when_graph_ends(static_cast<cudaStream_t>(stream), clear, alive);
  return alive;
}

}  // namespace fusedopt::cuda
