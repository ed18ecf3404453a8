#include "cuda/conveyor.h"

#include <algorithm>

#include "cuda/device.h"

namespace fusedopt::cuda {
namespace {

// Many, so that a small bucket of gradients wastes little of the window.
constexpr size_t kMostSlots = 32;
constexpr size_t kSmallestSlot = 128 << 10;  // A tile of three float64 moments fits.

Slots slots_in(void* window, size_t bytes) {
  const size_t count = std::clamp<size_t>(bytes / kSmallestSlot, 1, kMostSlots);
  return {static_cast<char*>(window), count, bytes / count / Slots::kAlignment * Slots::kAlignment};
}

}  // namespace

Conveyor::Conveyor(int device, void* window, size_t bytes)
    : device_(device),
      slots_(slots_in(window, bytes)),
      inbound_(new_stream()),
      outbound_(new_stream()),
      handover_(new_event()) {
  for (size_t i = 0; i < slots_.count; ++i) freed_.push_back(new_event());
}

// The window's memory is given back next. At the process's exit this fails, and that is harmless.
Conveyor::~Conveyor() {
  cudaStreamSynchronize(inbound_.get());
  cudaStreamSynchronize(outbound_.get());
}

void Conveyor::bring(const Chunk& chunk, cudaStream_t stream) {
  check(cudaStreamWaitEvent(inbound_.get(), freed_[chunk.slot].get(), 0));
  for (const Transfer& piece : chunk.transfers) {
    check(cudaMemcpyAsync(piece.device, piece.host, piece.bytes, cudaMemcpyHostToDevice,
                          inbound_.get()));
  }
  follow(stream, inbound_.get());
}

void Conveyor::take_back(const Chunk& chunk, Arrays written, cudaStream_t stream) {
  follow(outbound_.get(), stream);
  for (const Transfer& piece : chunk.transfers) {
    if (!(piece.kind & written)) continue;
    check(cudaMemcpyAsync(piece.host, piece.device, piece.bytes, cudaMemcpyDeviceToHost,
                          outbound_.get()));
  }
  check(cudaEventRecord(freed_[chunk.slot].get(), outbound_.get()));
}

void Conveyor::fence() { follow(inbound_.get(), outbound_.get()); }

void Conveyor::drain() {
  const DeviceGuard guard(device_);
  check(cudaStreamSynchronize(outbound_.get()));
}

// A wait takes the event as it is recorded then, so one event serves every handover.
void Conveyor::follow(cudaStream_t follower, cudaStream_t leader) {
  check(cudaEventRecord(handover_.get(), leader));
  check(cudaStreamWaitEvent(follower, handover_.get(), 0));
}

Conveyor::Owned<cudaStream_t> Conveyor::new_stream() {
  cudaStream_t stream;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return {stream, cudaStreamDestroy};
}

Conveyor::Owned<cudaEvent_t> Conveyor::new_event() {
  cudaEvent_t event;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
  return {event, cudaEventDestroy};
}

std::unique_ptr<HostLink> make_host_link(int device, void* window, size_t bytes) {
  const DeviceGuard guard(device);
  return std::make_unique<Conveyor>(device, window, bytes);
}

}  // namespace fusedopt::cuda
