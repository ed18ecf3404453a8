#include "cuda/staging.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <map>
#include <mutex>

#include "cuda/graphs.h"
#include "cuda/pinned.h"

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

// Grows to the most updates that were ever in flight, which CUDA's launch queue bounds.
class Pool {
 public:
  StagingSlot* take(size_t bytes) {
    size_t size = kSmallestSlot;
    while (size < bytes + StagingSlot::kFlagBytes) size *= 2;
    if (StagingSlot* slot = take_read(size)) return slot;

    // Pinning takes far longer than an update, so small buffers come several at a time.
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
  const auto release = [](void* slot) { pool().give_back_unused(static_cast<StagingSlot*>(slot)); };
  when_graph_ends(capturing_stream, release, slot_);
}

}  // namespace fusedopt::cuda
