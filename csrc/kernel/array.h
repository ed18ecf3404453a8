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
template <class T, class Window>
FUSEDOPT_OUT_OF_LINE Pack<T> gather(Window window, const T* data, const Dim* dims) {
  Pack<T> pack(T{});
  FUSEDOPT_NO_UNROLL
  for (int lane = 0; lane < kLanes && window.has(lane); ++lane) {
    pack.set(lane, data[strided_offset(dims, window.index(lane))]);
  }
  return pack;
}

template <class T, class Window>
FUSEDOPT_OUT_OF_LINE void scatter(Window window, T* data, const Dim* dims, Pack<T> pack) {
  FUSEDOPT_NO_UNROLL
  for (int lane = 0; lane < kLanes && window.has(lane); ++lane) {
    data[strided_offset(dims, window.index(lane))] = pack[lane];
  }
}

template <class T, class Window>
FUSEDOPT_INLINE Pack<T> load_as(const Window& window, const Array& array) {
  const T* data = static_cast<const T*>(array.data);
  return array.dims ? gather(window, data, array.dims) : window.load(data);
}

template <class T, class Window>
FUSEDOPT_INLINE void store_as(const Window& window, const Array& array, Pack<T> pack) {
  T* data = static_cast<T*>(array.data);
  array.dims ? scatter(window, data, array.dims, pack) : window.store(data, pack);
}

template <class Window>
FUSEDOPT_INLINE void prefetch(const Window& window, const Array& array) {
  if (!array.dims) window.prefetch(array.data, size_of(array.dtype));
}

// For dtypes of 16 or 32 bits.
template <class Window>
FUSEDOPT_INLINE Bits load_bits(const Window& window, const Array& array) {
  if (size_of(array.dtype) == 4) return load_as<uint32_t>(window, array);
  return convert<uint32_t>(load_as<uint16_t>(window, array));
}

template <class Window>
FUSEDOPT_INLINE void store_bits(const Window& window, const Array& array, Bits bits) {
  if (size_of(array.dtype) == 4) return store_as(window, array, bits);
  store_as(window, array, convert<uint16_t>(bits));
}

FUSEDOPT_INLINE Pack<float> decode(Bits bits, DType dtype) {
  if (dtype == DType::kFloat32) return bit_cast<float>(bits);
  return dtype == DType::kBFloat16 ? from_bfloat16(bits) : from_float16(bits);
}

FUSEDOPT_INLINE Bits encode(Pack<float> value, DType dtype, const Rounding& rounding) {
  if (dtype == DType::kFloat32) return bit_cast<uint32_t>(value);
  return dtype == DType::kBFloat16 ? rounding(value) : to_float16(value);
}

template <class Real>
FUSEDOPT_INLINE bool is_float64(const Array& array) {
  return std::is_same_v<Real, double> && array.dtype == DType::kFloat64;
}

template <class Real, class Window>
FUSEDOPT_INLINE Pack<Real> load(const Window& window, const Array& array) {
  if (is_float64<Real>(array)) return convert<Real>(load_as<double>(window, array));
  return convert<Real>(decode(load_bits(window, array), array.dtype));
}

// Returns what a later load will see.
template <class Real, class Window>
FUSEDOPT_INLINE Pack<Real> store(const Window& window, const Array& array, Pack<Real> value,
                                 const Rounding& rounding) {
  if (is_float64<Real>(array)) {
    store_as(window, array, convert<double>(value));
    return value;
  }
  const Bits bits = encode(convert<float>(value), array.dtype, rounding);
  store_bits(window, array, bits);
  return convert<Real>(decode(bits, array.dtype));
}

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
