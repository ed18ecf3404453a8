// Windows for the CPU (see kernel/pack.h): kLanes consecutive elements.
#pragma once

#include <cstdint>
#include <cstring>

#include "cpu/simd/pack.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <bool kWhole>
struct Window {
  // One core cannot keep enough cache misses in flight by demand loads alone, and the hardware
  // prefetcher stops at every page boundary.
  static constexpr int kPrefetchBytes = 1024;

  int64_t first;
  int count = kLanes;

  FUSEDOPT_INLINE int64_t index(int lane) const { return first + lane; }
  FUSEDOPT_INLINE bool has(int lane) const { return kWhole || lane < count; }

  FUSEDOPT_INLINE Pack<uint32_t> low_indices() const {
    static constexpr uint32_t kRamp[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Window<true>{0}.load(kRamp) + Pack<uint32_t>(uint32_t(first));
  }

  template <class T>
  FUSEDOPT_INLINE Pack<T> load(const T* array) const {
    Pack<T> pack(T{});
    std::memcpy(&pack.vector, array + first, (kWhole ? kLanes : count) * sizeof(T));
    return pack;
  }

  template <class T>
  FUSEDOPT_INLINE void store(T* array, Pack<T> pack) const {
    std::memcpy(array + first, &pack.vector, (kWhole ? kLanes : count) * sizeof(T));
  }

  FUSEDOPT_INLINE void prefetch(const void* array, int element_size) const {
    const uintptr_t here = reinterpret_cast<uintptr_t>(array) + first * element_size;
    __builtin_prefetch(reinterpret_cast<const void*>(here + kPrefetchBytes));
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
