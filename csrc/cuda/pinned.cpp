#include "cuda/pinned.h"

#include <mutex>
#include <new>

#include "core/executor.h"
#include "cuda/device.h"

namespace fusedopt::cuda {

char* allocate_pinned(size_t bytes) {
  const BesideCaptures beside;
  void* memory;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocPortable));
  return static_cast<char*>(memory);
}

void pin(int device, void* memory, size_t bytes) {
  const DeviceGuard guard(device);
  check(cudaHostRegister(memory, bytes, cudaHostRegisterPortable | cudaHostRegisterMapped));
}

// CUDA waits for the copies that may still be using it.
void unpin(int device, void* memory) {
  const DeviceGuard guard(device);
  const BesideCaptures beside;
  check(cudaHostUnregister(memory));
}

void* address_on(int device, void* pinned) {
  const DeviceGuard guard(device);
  void* address;
  check(cudaHostGetDevicePointer(&address, pinned, 0));
  return address;
}

Skips* lasting_skips(int device) {
  constexpr size_t kPageBytes = 4096;
  static std::mutex mutex;
  static char* page;
  static size_t used = kPageBytes;
  const std::lock_guard lock(mutex);
  if (used + sizeof(Skips) > kPageBytes) {
    const DeviceGuard guard(device);
    page = allocate_pinned(kPageBytes);
    used = 0;
  }
  used += sizeof(Skips);
  return new (page + used - sizeof(Skips)) Skips{};
}

}  // namespace fusedopt::cuda
