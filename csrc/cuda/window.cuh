// Windows for the GPU (see kernel/pack.h). A block of kThreads covers kThreads * kLanes consecutive
// elements. A thread's lanes are runs of kRun neighbours, dealt round the block, so that each
// access of a warp is one contiguous span. Accesses use the default cache policy: the streaming
// and no-allocate hints gain next to nothing in any kernel, and cost bandwidth in most.
#pragma once

#include <cstdint>
#include <type_traits>

#include "cuda/pack.cuh"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

constexpr int kVectorBytes = 16;

template <int threads, int run>
struct Shape {
  static constexpr int kThreads = threads, kRun = run;
  static constexpr int kSpan = kThreads * kLanes;
};

// A whole window lies inside its row, in aligned arrays, and is straight-line vector code. The
// other kind decides run by run. Both give a lane the same element, so sums do not depend on where
// an allocator put a tensor.
template <class Shape, bool kWhole>
struct Window {
  static constexpr int kThreads = Shape::kThreads, kRun = Shape::kRun;

  int64_t first;
  int count;  // How many of the block's elements exist.

  FUSEDOPT_INLINE int64_t index(int lane) const { return first + offset(lane); }
  FUSEDOPT_INLINE bool has(int lane) const { return kWhole || offset(lane) < count; }

  FUSEDOPT_INLINE Pack<uint32_t> low_indices() const {
    return Pack<uint32_t>::of([&](int lane) { return index(lane); });
  }

  template <class T>
  FUSEDOPT_INLINE Pack<T> load(const T* array) const {
    Pack<T> pack;
#pragma unroll
    for (int lane = 0; lane < kLanes; lane += kWidth<T>) {
      const T* source = address(array, lane);
      if (is_vector(source, lane)) {
        const Vector<T> vector = __ldca(reinterpret_cast<const Vector<T>*>(source));
        memcpy(&pack.lanes[lane], &vector, sizeof(vector));
      } else {
#pragma unroll
        for (int i = 0; i < kWidth<T>; ++i) pack.set(lane + i, has(lane + i) ? source[i] : T{});
      }
    }
    return pack;
  }

  template <class T>
  FUSEDOPT_INLINE void store(T* array, Pack<T> pack) const {
#pragma unroll
    for (int lane = 0; lane < kLanes; lane += kWidth<T>) {
      T* target = address(array, lane);
      if (is_vector(target, lane)) {
        Vector<T> vector;
        memcpy(&vector, &pack.lanes[lane], sizeof(vector));
        __stwb(reinterpret_cast<Vector<T>*>(target), vector);
      } else {
#pragma unroll
        for (int i = 0; i < kWidth<T>; ++i) {
          if (has(lane + i)) target[i] = pack[lane + i];
        }
      }
    }
  }

  // Branches between loads make each wait for the one before. Asking for every array first puts
  // all of the trips to DRAM in flight at once, and the loads then find their data in L2.
  FUSEDOPT_INLINE void prefetch(const void* array, int element_size) const {
    const int element = threadIdx.x * kLanes;
    if (kWhole || element >= count) return;
    const char* line = static_cast<const char*>(array) + (first + element) * element_size;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(line));
  }

 private:
  // The elements of one access.
  template <class T>
  static constexpr int kWidth = kRun * sizeof(T) < kVectorBytes ? kRun : kVectorBytes / sizeof(T);
  template <class T>
  using Vector = std::conditional_t<kWidth<T> * sizeof(T) == kVectorBytes, uint4, uint2>;

  FUSEDOPT_INLINE static int offset(int lane) {
    return threadIdx.x * kRun + (lane / kRun * kThreads * kRun + lane % kRun);
  }

  // One 64-bit sum per array; the rest is a constant in the instruction.
  template <class T>
  FUSEDOPT_INLINE T* address(T* array, int lane) const {
    __builtin_assume(__isGlobal(array));
    return array + index(0) + (lane / kRun * kThreads * kRun + lane % kRun);
  }

  template <class T>
  FUSEDOPT_INLINE bool is_vector(const T* address, int lane) const {
    return kWhole || (has(lane + kWidth<T> - 1) &&
                      reinterpret_cast<uintptr_t>(address) % sizeof(Vector<T>) == 0);
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
