// As much of CUDA as the conveyor uses. Work is only queued, and a wait for a stream runs that of
// all streams in a random order, as far as their events allow and no further than it has to.
#pragma once

#include <cstring>
#include <deque>
#include <functional>
#include <memory>
#include <random>
#include <vector>

struct FakeStream {
  std::deque<std::function<bool()>> work;  // Each returns false if it cannot run yet.
};
struct FakeEvent {
  std::shared_ptr<bool> has_happened = std::make_shared<bool>(true);
};

using cudaStream_t = FakeStream*;
using cudaEvent_t = FakeEvent*;
using cudaError_t = int;
enum cudaStreamCaptureMode { cudaStreamCaptureModeRelaxed };
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost };
enum { cudaStreamNonBlocking, cudaEventDisableTiming };

inline std::vector<cudaStream_t> all_streams;
inline std::mt19937 scheduler;

inline void enqueue(cudaStream_t stream, std::function<void()> task) {
  stream->work.push_back([task] { return task(), true; });
}

inline cudaError_t cudaStreamSynchronize(cudaStream_t awaited) {
  while (!awaited->work.empty()) {
    // Long runs let one stream get far ahead of the others.
    auto& work = all_streams[scheduler() % all_streams.size()]->work;
    for (int left = 1 << scheduler() % 10; left && !work.empty() && work.front()(); --left) {
      work.pop_front();
    }
  }
  return 0;
}

inline cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto flag = event->has_happened = std::make_shared<bool>(false);
  return enqueue(stream, [flag] { *flag = true; }), 0;
}

inline cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, int) {
  return stream->work.push_back([flag = event->has_happened] { return *flag; }), 0;
}

inline cudaError_t cudaMemcpyAsync(void* to, void* from, size_t bytes, int, cudaStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(to, from, bytes); }), 0;
}

inline cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, int) {
  return all_streams.push_back(*stream = new FakeStream), 0;
}
inline cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int) {
  return *event = new FakeEvent, 0;
}
inline cudaError_t cudaStreamDestroy(cudaStream_t) { return 0; }
inline cudaError_t cudaEventDestroy(cudaEvent_t) { return 0; }
inline cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode*) { return 0; }
