// What cpu_adam before DeepSpeed 0.8.1 takes from CUDA, done on the host. None of it is the rule.
#pragma once
#include <c10/util/Half.h>

#include <algorithm>
#include <cstdlib>

using __half = c10::Half;
using cudaStream_t = int;

inline void cudaMallocHost(void** memory, size_t bytes) { *memory = std::malloc(bytes); }
inline void cudaFreeHost(void* memory) { std::free(memory); }
inline void cudaStreamSynchronize(cudaStream_t) {}

struct Context {
  static Context Instance() { return {}; }
  cudaStream_t GetCurrentStream() { return 0; }
  cudaStream_t GetNewStream() { return 0; }
};

inline void launch_param_update(const float* from, __half* to, int count, cudaStream_t) {
  std::copy_n(from, count, to);
}

inline void launch_param_update_half(const float* from, __half* to, int count, cudaStream_t) {
  std::copy_n(reinterpret_cast<const __half*>(from), count, to);
}
