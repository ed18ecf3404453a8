// Reads and writes a window of an array of any dtype, dense or strided.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/table.h"
#include "kernel/rounding.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

struct Array {
  void* data;
  DType dtype;
  const Dim* dims = nullptr;  // Null if the elements lie in order.
};

FUSEDOPT_INLINE int64_t strided_offset(const Dim* dim, int64_t index) {
  int64_t offset = 0;
  FUSEDOPT_NO_UNROLL
  for (; dim[1].size != 0; ++dim) {
    offset += index % dim->size * dim->stride;
    index /= dim->size;
  }
  return offset + index * dim->stride;
}

// Strided arrays are rare and 64-bit divisions are long, so these two stay out of line.
template <class Lane, class T, class Window>
FUSEDOPT_OUT_OF_LINE Pack<Lane> gather(Window window, const T* data, const Dim* dims) {
  Pack<Lane> pack(Lane{});
  FUSEDOPT_NO_UNROLL
  for (int lane = 0; lane < kLanes && window.has(lane); ++lane) {
    pack.set(lane, data[strided_offset(dims, window.index(lane))]);
  }
  return pack;
}

template <class Lane, class T, class Window>
FUSEDOPT_OUT_OF_LINE void scatter(Window window, T* data, const Dim* dims, Pack<Lane> pack) {
  FUSEDOPT_NO_UNROLL
  for (int lane = 0; lane < kLanes && window.has(lane); ++lane) {
    data[strided_offset(dims, window.index(lane))] = T(pack[lane]);
  }
}

template <class T, class Window>
FUSEDOPT_INLINE Raw fetch_as(const Window& window, const Array& array) {
  const T* data = static_cast<const T*>(array.data);
  return array.dims ? narrow<T>(gather<uint32_t>(window, data, array.dims)) : window.load(data);
}

template <class T, class Window>
FUSEDOPT_INLINE void store_as(const Window& window, const Array& array, Bits bits) {
  T* data = static_cast<T*>(array.data);
  array.dims ? scatter(window, data, array.dims, bits) : window.store(data, narrow<T>(bits));
}

// Only the second array of a weights' format can have one-byte elements, so only it is asked.
template <bool kMayBeBytes = false, class Window>
FUSEDOPT_INLINE Raw fetch_bits(const Window& window, const Array& array) {
  if (!array.dims) window.prefetch(array.data, size_of(array.dtype));
  if (array.dtype == DType::kFloat32) return fetch_as<uint32_t>(window, array);
  if (kMayBeBytes && array.dtype == DType::kInt8) return fetch_as<uint8_t>(window, array);
  return fetch_as<uint16_t>(window, array);
}

template <bool kMayBeBytes = false>
FUSEDOPT_INLINE Bits bits_of(Raw raw, DType dtype) {
  if (dtype == DType::kFloat32) return widen<uint32_t>(raw);
  return kMayBeBytes && dtype == DType::kInt8 ? widen<uint8_t>(raw) : widen<uint16_t>(raw);
}

template <bool kMayBeBytes = false, class Window>
FUSEDOPT_INLINE void store_bits(const Window& window, const Array& array, Bits bits) {
  if (array.dtype == DType::kFloat32) return store_as<uint32_t>(window, array, bits);
  if (kMayBeBytes && array.dtype == DType::kInt8) return store_as<uint8_t>(window, array, bits);
  store_as<uint16_t>(window, array, bits);
}

FUSEDOPT_INLINE Pack<float> decode(Raw raw, DType dtype) {
  if (dtype == DType::kFloat32) return bit_cast<float>(widen<uint32_t>(raw));
  if (dtype == DType::kBFloat16) return from_bfloat16(widen<uint16_t>(raw));
  return from_float16(widen<uint16_t>(raw));
}

template <class Real>
FUSEDOPT_INLINE bool is_float64(const Array& array) {
  return std::is_same_v<Real, double> && array.dtype == DType::kFloat64;
}

// A window of floats on its way from memory. Nothing waits for it until value() is called.
template <class Real, class Window>
class Fetched {
 public:
  Fetched() = default;
  FUSEDOPT_INLINE Fetched(const Window& window, const Array& array)
      : window_(window), array_(array), raw_() {
    if (!is_float64<Real>(array)) {
      raw_ = fetch_bits(window, array);
    } else if (!array.dims) {
      window.prefetch(array.data, sizeof(double));
    }
  }

  FUSEDOPT_INLINE Bits bits() const { return bits_of(raw_, array_.dtype); }

  FUSEDOPT_INLINE Pack<Real> value() const {
    if (!is_float64<Real>(array_)) return convert<Real>(decode(raw_, array_.dtype));
    const double* data = static_cast<const double*>(array_.data);
    return convert<Real>(array_.dims ? gather<double>(window_, data, array_.dims)
                                     : window_.load(data));
  }

 private:
  Window window_;
  Array array_;
  Raw raw_;
};

// Returns what a later load will see.
template <class Real, class Window>
FUSEDOPT_INLINE Pack<Real> store(const Window& window, const Array& array, Pack<Real> value,
                                 const Rounding& rounding) {
  if (is_float64<Real>(array)) {
    double* data = static_cast<double*>(array.data);
    const Pack<double> wide = convert<double>(value);
    array.dims ? scatter(window, data, array.dims, wide) : window.store(data, wide);
    return value;
  }
  const Pack<float> single = convert<float>(value);
  if (array.dtype == DType::kFloat32) {
    store_as<uint32_t>(window, array, bit_cast<uint32_t>(single));
    return convert<Real>(single);
  }
  const bool is_bfloat16 = array.dtype == DType::kBFloat16;
  const Bits bits = is_bfloat16 ? rounding.bfloat16(single) : rounding.float16(single);
  store_as<uint16_t>(window, array, bits);
  return convert<Real>(is_bfloat16 ? from_bfloat16(bits) : from_float16(bits));
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
