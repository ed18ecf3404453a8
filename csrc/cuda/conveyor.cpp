#include "cuda/conveyor.h"

#include <algorithm>

#include "cuda/device.h"

namespace fusedopt::cuda {
namespace {

// Many, so that a small bucket of gradients wastes little of the dock.
constexpr size_t kMostBays = 32;
constexpr size_t kSmallestBay = 128 << 10;  // A tile of three float64 moments fits.

Bays bays_in(void* dock, size_t bytes) {
  const size_t count = std::clamp<size_t>(bytes / kSmallestBay, 1, kMostBays);
  return {static_cast<char*>(dock), count, bytes / count / Bays::kAlignment * Bays::kAlignment};
}

}  // namespace

Conveyor::Conveyor(int device, void* dock, size_t bytes)
    : device_(device),
      bays_(bays_in(dock, bytes)),
      inbound_(new_stream()),
      outbound_(new_stream()),
      handover_(new_event()) {
  for (size_t i = 0; i < bays_.count; ++i) freed_.push_back(new_event());
}

// The dock's memory is given back next. At the process's exit this fails, and that is harmless.
Conveyor::~Conveyor() {
  const BesideCaptures beside;
  cudaStreamSynchronize(inbound_.get());
  cudaStreamSynchronize(outbound_.get());
}

void Conveyor::bring(const Chunk& chunk, cudaStream_t stream) {
  check(cudaStreamWaitEvent(inbound_.get(), freed_[chunk.bay].get(), 0));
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
  check(cudaEventRecord(freed_[chunk.bay].get(), outbound_.get()));
}

void Conveyor::fence() { follow(inbound_.get(), outbound_.get()); }

void Conveyor::drain() {
  const DeviceGuard guard(device_);
  const BesideCaptures beside;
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

std::unique_ptr<HostLink> make_host_link(int device, void* dock, size_t bytes) {
  const DeviceGuard guard(device);
  return std::make_unique<Conveyor>(device, dock, bytes);
}

}  // namespace fusedopt::cuda
