// Pack for the CPU (see kernel/pack.h): one vector register of the instruction set being compiled.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#ifdef __x86_64__
// gcc 12 takes the deliberately undefined registers in its own intrinsics for bugs.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "core/target.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#define FUSEDOPT_SIMD(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#define FUSEDOPT_SIMD(name) _mm256_##name
#else
constexpr int kLanes = 4;
#endif

constexpr bool kSubnormalsAreSlow = true;

template <class T>
struct Pack {
  typedef T Vector __attribute__((vector_size(kLanes * sizeof(T))));
  Vector vector;

  Pack() = default;
  FUSEDOPT_INLINE explicit Pack(T value) : vector(value - Vector{}) {}

  // From a compiler or intrinsic vector of the same size, bit for bit.
  template <class Other>
  FUSEDOPT_INLINE static Pack of(Other other) {
    Pack pack;
    pack.vector = reinterpret_cast<Vector>(other);
    return pack;
  }

  FUSEDOPT_INLINE T operator[](int lane) const { return vector[lane]; }
  FUSEDOPT_INLINE void set(int lane, T value) { vector[lane] = value; }

  FUSEDOPT_INLINE Pack operator+(Pack other) const { return of(vector + other.vector); }
  FUSEDOPT_INLINE Pack operator-(Pack other) const { return of(vector - other.vector); }
  FUSEDOPT_INLINE Pack operator*(Pack other) const { return of(vector * other.vector); }
  FUSEDOPT_INLINE Pack operator/(Pack other) const { return of(vector / other.vector); }
  FUSEDOPT_INLINE Pack operator&(Pack other) const { return of(vector & other.vector); }
  FUSEDOPT_INLINE Pack operator|(Pack other) const { return of(vector | other.vector); }
  FUSEDOPT_INLINE Pack operator^(Pack other) const { return of(vector ^ other.vector); }
  FUSEDOPT_INLINE Pack operator<<(int bits) const { return of(vector << bits); }
  FUSEDOPT_INLINE Pack operator>>(int bits) const { return of(vector >> bits); }
  FUSEDOPT_INLINE auto operator==(Pack other) const { return vector == other.vector; }
  FUSEDOPT_INLINE auto operator>(Pack other) const { return vector > other.vector; }
};

using Bits = Pack<uint32_t>;

// Loads and stores convert as they go, so there is nothing left for these to do.
using Raw = Bits;
template <class T>
FUSEDOPT_INLINE Bits widen(Raw raw) {
  return raw;
}
template <class T>
FUSEDOPT_INLINE Raw narrow(Bits bits) {
  return bits;
}

#ifdef FUSEDOPT_SIMD
typedef long long HalfRegister __attribute__((vector_size(sizeof(Pack<uint16_t>))));
#endif

template <class Mask, class T>
FUSEDOPT_INLINE Pack<T> select(Mask mask, Pack<T> if_true, Pack<T> if_false) {
  return Pack<T>::of(mask ? if_true.vector : if_false.vector);
}

// Spelt as one expression, each of these is one instruction.
FUSEDOPT_INLINE Bits larger(Bits a, Bits b) {
  return Bits::of(a.vector > b.vector ? a.vector : b.vector);
}

FUSEDOPT_INLINE Bits smaller(Bits a, Bits b) {
  return Bits::of(a.vector < b.vector ? a.vector : b.vector);
}

// Compares lanes that are kDistance apart, and then nearer ones. As a loop over the lanes, gcc
// often takes them out one at a time.
template <int kDistance = kLanes / 2, int... kLane>
FUSEDOPT_INLINE uint32_t largest_lane(Bits bits, std::integer_sequence<int, kLane...> lanes) {
  bits = larger(bits, Bits::of(Bits::Vector{bits[kLane ^ kDistance]...}));
  if constexpr (kDistance == 1) {
    return bits[0];
  } else {
    return largest_lane<kDistance / 2>(bits, lanes);
  }
}

template <class To, class From>
FUSEDOPT_INLINE Pack<To> bit_cast(Pack<From> pack) {
  return Pack<To>::of(pack.vector);
}

template <class To, class From>
FUSEDOPT_INLINE Pack<To> convert(Pack<From> pack) {
#ifdef FUSEDOPT_SIMD
  // gcc would widen each half of the register on its own, and bytes one at a time.
  if constexpr (std::is_same_v<From, uint8_t>) {
    __m128i bytes{};
    std::memcpy(&bytes, &pack, sizeof(pack));
    return Pack<To>::of(FUSEDOPT_SIMD(cvtepu8_epi32)(bytes));
  }
  if constexpr (std::is_same_v<From, uint16_t>) {
    return Pack<To>::of(FUSEDOPT_SIMD(cvtepu16_epi32)(reinterpret_cast<HalfRegister>(pack.vector)));
  }
  if constexpr (std::is_same_v<To, uint8_t>) {  // It would also narrow them one at a time.
#ifdef __AVX512F__
    return Pack<To>::of(_mm512_cvtepi32_epi8(__m512i(pack.vector)));
#else
    const __m256i firsts = _mm256_shuffle_epi8(__m256i(pack.vector), _mm256_set1_epi32(0x0C080400));
    const __m128i bytes =
        _mm_unpacklo_epi32(_mm256_castsi256_si128(firsts), _mm256_extracti128_si256(firsts, 1));
    return Pack<To>::of(_mm_cvtsi128_si64(bytes));
#endif
  }
#endif
  return Pack<To>::of(__builtin_convertvector(pack.vector, typename Pack<To>::Vector));
}

template <class Real>
FUSEDOPT_INLINE Pack<Real> mad(Pack<Real> a, Pack<Real> b, Pack<Real> c) {
#ifdef FUSEDOPT_SIMD
  if constexpr (std::is_same_v<Real, float>) {
    return Pack<Real>::of(FUSEDOPT_SIMD(fmadd_ps)(a.vector, b.vector, c.vector));
  }
#endif
  return a * b + c;
}

template <class Real>
FUSEDOPT_INLINE Pack<Real> root(Pack<Real> pack) {
#ifdef FUSEDOPT_SIMD
  if constexpr (std::is_same_v<Real, float>) {
    return Pack<Real>::of(FUSEDOPT_SIMD(sqrt_ps)(pack.vector));
  }
#endif
  // Without errno to set, the compiler turns this loop into vector square roots.
  Real lanes[kLanes];
  std::memcpy(lanes, &pack, sizeof(pack));
  for (Real& lane : lanes) {
    lane = std::is_same_v<Real, float> ? __builtin_sqrtf(float(lane)) : Real(__builtin_sqrt(lane));
  }
  std::memcpy(&pack.vector, lanes, sizeof(pack));
  return pack;
}

#ifdef FUSEDOPT_SIMD

FUSEDOPT_INLINE Pack<float> from_float16(Bits stored) {
  const auto halves = reinterpret_cast<HalfRegister>(convert<uint16_t>(stored).vector);
  return Pack<float>::of(FUSEDOPT_SIMD(cvtph_ps)(halves));
}

FUSEDOPT_INLINE Bits to_float16(Pack<float> value) {
  const auto halves = FUSEDOPT_SIMD(cvtps_ph)(value.vector, _MM_FROUND_TO_NEAREST_INT);
  return convert<uint32_t>(Pack<uint16_t>::of(halves));
}

#elif !defined(FUSEDOPT_NEON)

// The exponent biases differ by 112. A subnormal fp16 counts in units of 2^-24, and so does the
// mantissa of a float32 in [0.5, 1): adding or taking away 0.5 converts, and rounds to even.

FUSEDOPT_INLINE Pack<float> from_float16(Bits stored) {
  const Bits magnitude = stored & Bits(0x7FFF);
  const Bits rebias = select(magnitude > Bits(0x7BFF), Bits(224 << 23), Bits(112 << 23));
  const Pack<float> half(0.5f);
  const Pack<float> subnormal = bit_cast<float>(bit_cast<uint32_t>(half) | magnitude) - half;
  const Bits value =
      select(magnitude > Bits(0x3FF), (magnitude << 13) + rebias, bit_cast<uint32_t>(subnormal));
  return bit_cast<float>(value | ((stored ^ magnitude) << 16));
}

FUSEDOPT_INLINE Bits to_float16(Pack<float> value) {
  const Bits bits = bit_cast<uint32_t>(value), magnitude = bits & Bits(0x7FFFFFFF);
  const Pack<float> half(0.5f), size = bit_cast<float>(magnitude);
  const Bits odd = (magnitude >> 13) & Bits(1);
  const Bits normal = (magnitude - Bits(112 << 23) + Bits(0xFFF) + odd) >> 13;
  const Bits subnormal = bit_cast<uint32_t>(size + half) - bit_cast<uint32_t>(half);
  Bits result = select(size > Pack<float>(0x1p-14f), normal, subnormal);
  result = select(size > Pack<float>(65536.0f), Bits(0x7C00), result);
  result = select(size == size, result, Bits(0x7E00));
  return result | ((bits ^ magnitude) >> 16);
}

#endif

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt

#ifdef FUSEDOPT_NEON
#include "cpu/simd/neon.h"
#endif
