#include "cuda/device.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace fusedopt::cuda {
namespace {

// Going back with cudaSetDevice would create a context, at a cost of hundreds of megabytes, on a
// GPU that the process may never have used. The driver can restore "no context" as well.
struct Driver {
  int (*get_context)(void**) = nullptr;
  int (*set_context)(void*) = nullptr;

  Driver() {
    if (void* library = dlopen("libcuda.so.1", RTLD_LAZY)) {
      get_context = reinterpret_cast<decltype(get_context)>(dlsym(library, "cuCtxGetCurrent"));
      set_context = reinterpret_cast<decltype(set_context)>(dlsym(library, "cuCtxSetCurrent"));
    }
    if (!get_context || !set_context) throw std::runtime_error("libcuda.so.1 cannot be loaded");
  }
};

const Driver& driver() {
  static const Driver instance;
  return instance;
}

}  // namespace

void check(cudaError_t status) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(status));
}

DeviceGuard::DeviceGuard(int device) {
  int current;
  check(cudaGetDevice(&current));
  driver().get_context(&previous_context_);
  switched_ = current != device;
  if (switched_) check(cudaSetDevice(device));
}

DeviceGuard::~DeviceGuard() {
  if (switched_) driver().set_context(previous_context_);
}

DeviceLimits query_limits(int device) {
  const auto attribute = [&](cudaDeviceAttr which) {
    int value;
    check(cudaDeviceGetAttribute(&value, which, device));
    return value;
  };
  return {attribute(cudaDevAttrMultiProcessorCount),
          attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor),
          attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin),
          attribute(cudaDevAttrReservedSharedMemoryPerBlock),
          attribute(cudaDevAttrCooperativeLaunch) != 0};
}

}  // namespace fusedopt::cuda
