#include "cuda/staging.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "cuda/device.h"

namespace fusedopt::cuda {

struct StagingSlot {
  static constexpr size_t kFlagBytes = 128;  // A cache line of their own, and then some.
  static_assert(kUploadBlocks * sizeof(uint32_t) <= kFlagBytes);

  char* memory;
  size_t size;

  volatile uint32_t* flags() const { return reinterpret_cast<uint32_t*>(memory); }
  void set_flags(uint32_t value) const { std::fill_n(flags(), kUploadBlocks, value); }
  bool is_read() const {
    return std::all_of(flags(), flags() + kUploadBlocks, [](uint32_t flag) { return flag == 0; });
  }
};

namespace {

// Pinning is not allowed during a capture unless the thread declares it harmless.
char* allocate_pinned(size_t bytes) {
  cudaStreamCaptureMode mode = cudaStreamCaptureModeRelaxed;
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  void* memory;
  const cudaError_t status = cudaHostAlloc(&memory, bytes, cudaHostAllocPortable);
  check(cudaThreadExchangeStreamCaptureMode(&mode));
  check(status);
  return static_cast<char*>(memory);
}

// Holds as many buffers as there have ever been steps in flight, which CUDA's launch queue bounds.
// They are never unpinned: that would synchronize the device.
class Pool {
 public:
  StagingSlot* take(size_t bytes) {
    size_t size = kSmallestSlot;
    while (size < bytes + StagingSlot::kFlagBytes) size *= 2;
    if (StagingSlot* slot = take_read(size)) return slot;

    // Pinning takes far longer than a step, so small buffers come several at a time.
    const size_t slots = std::max<size_t>(1, kSlabBytes / size);
    char* slab = allocate_pinned(slots * size);
    for (size_t i = 1; i < slots; ++i) give_back_unused(new StagingSlot{slab + i * size, size});
    return new StagingSlot{slab, size};
  }

  void give_back(StagingSlot* slot) {
    const std::lock_guard lock(mutex_);
    oldest_first_[slot->size].push_back(slot);
  }

  void give_back_unused(StagingSlot* slot) {
    slot->set_flags(0);
    const std::lock_guard lock(mutex_);
    oldest_first_[slot->size].push_front(slot);
  }

 private:
  static constexpr size_t kSmallestSlot = 4 << 10;
  static constexpr size_t kSlabBytes = 1 << 20;

  StagingSlot* take_read(size_t size) {
    const std::lock_guard lock(mutex_);
    std::deque<StagingSlot*>& slots = oldest_first_[size];
    const auto found =
        std::find_if(slots.begin(), slots.end(), [](StagingSlot* slot) { return slot->is_read(); });
    if (found == slots.end()) return nullptr;
    std::atomic_thread_fence(std::memory_order_acquire);
    StagingSlot* slot = *found;
    slots.erase(found);
    return slot;
  }

  std::mutex mutex_;
  std::map<size_t, std::deque<StagingSlot*>> oldest_first_;
};

// Never destroyed: CUDA may release a graph while the process exits.
Pool& pool() {
  static Pool& instance = *new Pool;
  return instance;
}

}  // namespace

StagingBuffer::StagingBuffer(size_t bytes) : slot_(pool().take(bytes)) { slot_->set_flags(1); }

StagingBuffer::~StagingBuffer() {
  if (captured_) return;
  uploaded_ ? pool().give_back(slot_) : pool().give_back_unused(slot_);
}

char* StagingBuffer::data() const { return slot_->memory + StagingSlot::kFlagBytes; }
volatile uint32_t* StagingBuffer::unread_flags() const { return slot_->flags(); }

void StagingBuffer::leave_to_kernel() { uploaded_ = true; }

void StagingBuffer::leave_to_graph(cudaStream_t capturing_stream) {
  captured_ = true;
  cudaStreamCaptureStatus status;
  cudaGraph_t graph;
#if CUDART_VERSION >= 12000
  const cudaError_t found = cudaStreamGetCaptureInfo(capturing_stream, &status, nullptr, &graph);
#else
  const cudaError_t found = cudaStreamGetCaptureInfo_v2(capturing_stream, &status, nullptr, &graph);
#endif
  // A driver older than 465 cannot say when a graph dies. The buffer is then never reused.
  if (found == cudaErrorCallRequiresNewerDriver) return;
  check(found);
  const auto release = [](void* slot) { pool().give_back_unused(static_cast<StagingSlot*>(slot)); };
  cudaUserObject_t owner;
  check(cudaUserObjectCreate(&owner, slot_, release, 1, cudaUserObjectNoDestructorSync));
  check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove));
}

}  // namespace fusedopt::cuda
