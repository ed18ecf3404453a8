// Operations that follow from Pack's own, unless a processor has an instruction for them.
#pragma once

#include <cstdint>

#include "kernel/pack.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

FUSEDOPT_INLINE uint32_t larger(uint32_t a, uint32_t b) { return a > b ? a : b; }
FUSEDOPT_INLINE uint32_t smaller(uint32_t a, uint32_t b) { return a > b ? b : a; }

// Neither may be NaN.
template <class T>
FUSEDOPT_INLINE Pack<T> larger(Pack<T> a, Pack<T> b) {
  return select(a > b, a, b);
}

template <class T>
FUSEDOPT_INLINE Pack<T> smaller(Pack<T> a, Pack<T> b) {
  return select(a > b, b, a);
}

#ifndef FUSEDOPT_HARDWARE_ARITHMETIC
FUSEDOPT_INLINE uint32_t bit_width(uint32_t nonzero) { return 32 - __builtin_clz(nonzero); }

FUSEDOPT_INLINE Pack<float> magnitude(Pack<float> a) {
  return bit_cast<float>(bit_cast<uint32_t>(a) & Bits(0x7FFFFFFF));
}

FUSEDOPT_INLINE Pack<double> magnitude(Pack<double> a) { return larger(a, Pack<double>(0) - a); }

// These may lose the last bits, and take subnormal numbers for zero.
FUSEDOPT_INLINE Pack<float> quick_root(Pack<float> a) { return root(a); }
FUSEDOPT_INLINE Pack<float> quick_divide(Pack<float> a, Pack<float> b) { return a / b; }
FUSEDOPT_INLINE Pack<float> quick_over_root(Pack<float> a, Pack<float> b) { return a / root(b); }

// False only if no lane does. Looking across a SIMD register would cost more than it saves.
FUSEDOPT_INLINE bool may_exceed(Bits, uint32_t /*limit*/) { return true; }
#endif

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
