// Windows for the GPU (see kernel/pack.h). A block of kThreads covers kThreads * kLanes consecutive
// elements. A thread's lanes are runs of kRun neighbours, dealt round the block, so that each
// access of a warp is one contiguous span. Accesses use the default cache policy: the streaming
// and no-allocate hints gain next to nothing in any kernel, and cost bandwidth in most.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/layout.h"
#include "cuda/pack.cuh"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

constexpr int kVectorBytes = 16;
constexpr int kWarpSize = 32;
constexpr unsigned kAllLanes = 0xFFFFFFFF;

FUSEDOPT_INLINE void prefetch_to_l2(const void* array, int64_t element, int element_size) {
  const char* address = static_cast<const char*>(array) + element * element_size;
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

template <int threads, int run>
struct Shape {
  static constexpr int kThreads = threads, kRun = run;
  static constexpr int kSpan = kThreads * kLanes;
};

// A whole window lies inside its row, in aligned arrays, and is straight-line vector code. The
// other kind decides run by run. Both give a lane the same element, so sums do not depend on where
// an allocator put a tensor. A thread's span is its one window.
template <class Shape, bool kWhole>
struct Window {
  static constexpr int kThreads = Shape::kThreads, kRun = Shape::kRun, kWindows = 1;

  int64_t first;
  int count;  // How many of the block's elements exist.

  FUSEDOPT_INLINE Window operator[](int) const { return *this; }

  FUSEDOPT_INLINE int64_t index(int lane) const { return first + offset(lane); }
  FUSEDOPT_INLINE bool has(int lane) const { return kWhole || offset(lane) < count; }

  FUSEDOPT_INLINE Bits low_indices() const {
    return Bits::of([&](int lane) { return index(lane); });
  }

  template <class T>
  FUSEDOPT_INLINE auto load(const T* array) const {
    Travelling<T> raw{};
#pragma unroll
    for (int lane = 0; lane < kLanes; lane += kWidth<T>) {
      const T* source = address(array, lane);
      Vector<T> vector;
      if (is_vector(source, lane)) {
        vector = __ldca(reinterpret_cast<const Vector<T>*>(source));
      } else {
        T elements[kWidth<T>];
#pragma unroll
        for (int i = 0; i < kWidth<T>; ++i) elements[i] = has(lane + i) ? source[i] : T{};
        memcpy(&vector, elements, sizeof(vector));
      }
      memcpy(reinterpret_cast<char*>(&raw) + lane * sizeof(T), &vector, sizeof(vector));
    }
    return raw;
  }

  template <class T, class Travelling>
  FUSEDOPT_INLINE void store(T* array, Travelling raw) const {
#pragma unroll
    for (int lane = 0; lane < kLanes; lane += kWidth<T>) {
      T* target = address(array, lane);
      Vector<T> vector;
      memcpy(&vector, reinterpret_cast<const char*>(&raw) + lane * sizeof(T), sizeof(vector));
      if (is_vector(target, lane)) {
        __stwb(reinterpret_cast<Vector<T>*>(target), vector);
      } else {
        T elements[kWidth<T>];
        memcpy(elements, &vector, sizeof(vector));
#pragma unroll
        for (int i = 0; i < kWidth<T>; ++i) {
          if (has(lane + i)) target[i] = elements[i];
        }
      }
    }
  }

  // A block of 8-bit moments belongs to half a warp.
  FUSEDOPT_INLINE bool leads() const { return threadIdx.x % (kWarpSize / 2) == 0 && has(0); }

  // Both blocks of a warp take one branch. Ragged windows are rare, and take the general one.
  FUSEDOPT_INLINE bool anywhere(bool is_so) const {
    return !kWhole || __any_sync(kAllLanes, is_so);
  }

  FUSEDOPT_INLINE uint32_t largest(Bits bits) const {
    static_assert(kRun == kLanes && kLanes * kWarpSize / 2 == kBlockElements);
    uint32_t most = largest_lane(bits);
#if __CUDA_ARCH__ >= 800
    const bool is_upper = threadIdx.x & kWarpSize / 2;
    const uint32_t lower = __reduce_max_sync(kAllLanes, is_upper ? 0 : most);
    const uint32_t upper = __reduce_max_sync(kAllLanes, is_upper ? most : 0);
    return is_upper ? upper : lower;
#else
#pragma unroll
    for (int distance = kWarpSize / 4; distance > 0; distance /= 2) {
      most = max(most, __shfl_xor_sync(kAllLanes, most, distance));
    }
    return most;
#endif
  }

  // Only float64 needs it: that is too wide for a thread to hold all of its loads at once.
  FUSEDOPT_INLINE void prefetch(const void* array, int element_size) const {
    const int element = threadIdx.x * kLanes;
    if (kWhole || element_size < 8 || element >= count) return;
    prefetch_to_l2(array, first + element, element_size);
  }

 private:
  template <class T>
  using Travelling = std::conditional_t<std::is_same_v<T, double>, Pack<double>, Raw>;

  // The elements of one access.
  template <class T>
  static constexpr int kWidth = kRun * sizeof(T) < kVectorBytes ? kRun : kVectorBytes / sizeof(T);
  template <class T>
  using Vector =
      std::conditional_t<kWidth<T> * sizeof(T) == 16, uint4,
                         std::conditional_t<kWidth<T> * sizeof(T) == 8, uint2, uint32_t>>;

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
