// Windows and spans for the CPU (see kernel/pack.h): consecutive elements.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/layout.h"
#include "cpu/simd/pack.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// kLanes elements. It is also a span of one window.
template <bool kWhole>
struct Window {
  static constexpr int kWindows = 1;
  // One core cannot keep enough cache misses in flight by demand loads alone, and the hardware
  // prefetcher stops at every page boundary.
  static constexpr int kPrefetchBytes = 1024;

  int64_t first;
  int count;  // How many of the lanes exist.

  FUSEDOPT_INLINE Window operator[](int) const { return *this; }

  FUSEDOPT_INLINE int64_t index(int lane) const { return first + lane; }
  FUSEDOPT_INLINE bool has(int lane) const { return kWhole || lane < count; }

  FUSEDOPT_INLINE Bits low_indices() const {
    static constexpr uint32_t kRamp[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return Window<true>{0, kLanes}.load(kRamp) + Bits(uint32_t(first));
  }

  template <class T>
  FUSEDOPT_INLINE Raw load(const T* array) const {
    return convert<uint32_t>(read(array));
  }
  FUSEDOPT_INLINE Pack<double> load(const double* array) const { return read(array); }

  template <class T, class Lane>
  FUSEDOPT_INLINE void store(T* array, Pack<Lane> lanes) const {
    const Pack<T> pack = convert<T>(lanes);
    std::memcpy(array + first, &pack.vector, (kWhole ? kLanes : count) * sizeof(T));
  }

  FUSEDOPT_INLINE void prefetch(const void* array, int element_size) const {
    const uintptr_t here = reinterpret_cast<uintptr_t>(array) + first * element_size;
    __builtin_prefetch(reinterpret_cast<const void*>(here + kPrefetchBytes));
  }

 private:
  template <class T>
  FUSEDOPT_INLINE Pack<T> read(const T* array) const {
    Pack<T> pack(T{});
    std::memcpy(&pack.vector, array + first, (kWhole ? kLanes : count) * sizeof(T));
    return pack;
  }
};

// The span of one block of 8-bit moments.
template <bool kWhole>
struct Block {
  static constexpr int kWindows = kBlockElements / kLanes;

  int64_t first;
  int count;

  FUSEDOPT_INLINE Window<kWhole> operator[](int i) const {
    const int left = count - i * kLanes;
    return {first + i * kLanes, left < 0 ? 0 : left < kLanes ? left : kLanes};
  }

  FUSEDOPT_INLINE bool leads() const { return true; }
  FUSEDOPT_INLINE bool anywhere(bool is_so) const { return !kWhole || is_so; }

  FUSEDOPT_INLINE uint32_t largest(Bits bits) const {
    return largest_lane(bits, std::make_integer_sequence<int, kLanes>{});
  }
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
