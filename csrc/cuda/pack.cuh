// Pack for the GPU (see kernel/pack.h): the eight elements that one thread holds in registers.
#pragma once

#include <cstdint>
#include <cstring>
#include <utility>

#include "core/target.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

constexpr int kLanes = 8;
constexpr bool kSubnormalsAreSlow = false;

template <class T>
struct Pack {
  T lanes[kLanes];

  Pack() = default;
  FUSEDOPT_INLINE explicit Pack(T value) : Pack(of([=](int) { return value; })) {}

  template <class PerLane>
  FUSEDOPT_INLINE static Pack of(PerLane per_lane) {
    return of(per_lane, std::make_integer_sequence<int, kLanes>{});
  }

  template <class PerLane, int... kLane>
  FUSEDOPT_INLINE static Pack of(PerLane per_lane, std::integer_sequence<int, kLane...>) {
    Pack pack;
    ((pack.lanes[kLane] = T(per_lane(kLane))), ...);
    return pack;
  }

  FUSEDOPT_INLINE T operator[](int lane) const { return lanes[lane]; }
  FUSEDOPT_INLINE void set(int lane, T value) { lanes[lane] = value; }

#define FUSEDOPT_LANEWISE(Result, op)                                     \
  FUSEDOPT_INLINE Pack<Result> operator op(const Pack& other) const {     \
    return Pack<Result>::of([&](int i) { return lanes[i] op other[i]; }); \
  }
  FUSEDOPT_LANEWISE(T, +)
  FUSEDOPT_LANEWISE(T, -)
  FUSEDOPT_LANEWISE(T, *)
  FUSEDOPT_LANEWISE(T, &)
  FUSEDOPT_LANEWISE(T, |)
  FUSEDOPT_LANEWISE(T, ^)
  FUSEDOPT_LANEWISE(bool, ==)
  FUSEDOPT_LANEWISE(bool, >)
#undef FUSEDOPT_LANEWISE

  FUSEDOPT_INLINE Pack operator<<(int bits) const {
    return of([&](int i) { return lanes[i] << bits; });
  }
  FUSEDOPT_INLINE Pack operator>>(int bits) const {
    return of([&](int i) { return lanes[i] >> bits; });
  }
};

using Bits = Pack<uint32_t>;

// Elements side by side, as in memory. Narrow ones leave the last words unused.
struct Raw {
  uint32_t words[kLanes];
};

template <class T>
FUSEDOPT_INLINE Bits widen(Raw raw) {
  constexpr int kPerWord = 4 / sizeof(T);
  return Bits::of([&](int i) {
    const uint32_t word = raw.words[i / kPerWord];
    if constexpr (kPerWord == 4) return __byte_perm(word, 0, 0x4440 + i % 4);
    return uint32_t(T(word >> i % kPerWord * 16));
  });
}

template <class T>
FUSEDOPT_INLINE Raw narrow(Bits bits) {
  const auto bytes = [&](int i) { return __byte_perm(bits[i], bits[i + 1], 0x0040); };
  Raw raw{};
#pragma unroll
  for (int i = 0; i < kLanes * int(sizeof(T)) / 4; ++i) {
    if constexpr (sizeof(T) == 4) raw.words[i] = bits[i];
    if constexpr (sizeof(T) == 2) raw.words[i] = (bits[2 * i] & 0xFFFF) | bits[2 * i + 1] << 16;
    if constexpr (sizeof(T) == 1)
      raw.words[i] = __byte_perm(bytes(4 * i), bytes(4 * i + 2), 0x5410);
  }
  return raw;
}

template <class T>
FUSEDOPT_INLINE Pack<T> select(Pack<bool> mask, Pack<T> if_true, Pack<T> if_false) {
  return Pack<T>::of([&](int i) { return mask[i] ? if_true[i] : if_false[i]; });
}

template <class To, class From>
FUSEDOPT_INLINE Pack<To> convert(Pack<From> pack) {
  return Pack<To>::of([&](int i) { return pack[i]; });
}

template <class To, class From>
FUSEDOPT_INLINE Pack<To> bit_cast(Pack<From> pack) {
  return Pack<To>::of([&](int i) {
    To bits;
    memcpy(&bits, &pack.lanes[i], sizeof(bits));
    return bits;
  });
}

template <class Real>
FUSEDOPT_INLINE Pack<Real> mad(Pack<Real> a, Pack<Real> b, Pack<Real> c) {
  return Pack<Real>::of([&](int i) { return fma(a[i], b[i], c[i]); });
}

// The float32 root and quotient are within two ulps over the whole range, subnormals included. The
// correctly rounded ones each branch to a subroutine, which costs registers and stops the lanes
// from being interleaved.
FUSEDOPT_INLINE Pack<float> root(Pack<float> pack) {
  return Pack<float>::of([&](int i) {
    float result;
    asm("sqrt.approx.f32 %0, %1;" : "=f"(result) : "f"(pack[i]));
    return result;
  });
}

FUSEDOPT_INLINE Pack<float> operator/(Pack<float> a, Pack<float> b) {
  return Pack<float>::of([&](int i) {
    float result;
    asm("div.full.f32 %0, %1, %2;" : "=f"(result) : "f"(a[i]), "f"(b[i]));
    return result;
  });
}

// See kernel/arithmetic.h.
#define FUSEDOPT_HARDWARE_ARITHMETIC
FUSEDOPT_INLINE uint32_t bit_width(uint32_t nonzero) { return 32 - __clz(nonzero); }

FUSEDOPT_INLINE Pack<float> larger(Pack<float> a, Pack<float> b) {
  return Pack<float>::of([&](int i) { return fmaxf(a[i], b[i]); });
}

FUSEDOPT_INLINE Pack<float> magnitude(Pack<float> pack) {
  return Pack<float>::of([&](int i) { return fabsf(pack[i]); });
}

FUSEDOPT_INLINE Pack<float> quick_root(Pack<float> pack) {
  return Pack<float>::of([&](int i) {
    float result;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(pack[i]));
    return result;
  });
}

FUSEDOPT_INLINE Pack<float> quick_divide(Pack<float> a, Pack<float> b) {
  return Pack<float>::of([&](int i) {
    float reciprocal;
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(reciprocal) : "f"(b[i]));
    return a[i] * reciprocal;
  });
}

FUSEDOPT_INLINE Pack<float> quick_over_root(Pack<float> a, Pack<float> b) {
  return Pack<float>::of([&](int i) {
    float inverse_root;
    asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(inverse_root) : "f"(b[i]));
    return a[i] * inverse_root;
  });
}

FUSEDOPT_INLINE uint32_t largest_lane(Bits bits) {
  uint32_t most = bits[0];
#pragma unroll
  for (int lane = 1; lane < kLanes; ++lane) most = max(most, bits[lane]);
  return most;
}

// For the whole warp, since a branch that no thread can diverge on stays a branch.
FUSEDOPT_INLINE bool may_exceed(Bits bits, uint32_t limit) {
  return __builtin_expect(__any_sync(0xFFFFFFFF, largest_lane(bits) > limit), false);
}

FUSEDOPT_INLINE Pack<double> root(Pack<double> pack) {
  return Pack<double>::of([&](int i) { return sqrt(pack[i]); });
}

FUSEDOPT_INLINE Pack<double> operator/(Pack<double> a, Pack<double> b) {
  return Pack<double>::of([&](int i) { return a[i] / b[i]; });
}

FUSEDOPT_INLINE Pack<float> from_float16(Bits stored) {
  return Pack<float>::of([&](int i) {
    float result;
    asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(uint16_t(stored[i])));
    return result;
  });
}

FUSEDOPT_INLINE Bits to_float16(Pack<float> value) {
  return Bits::of([&](int i) {
    uint16_t result;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result) : "f"(value[i]));
    return result;
  });
}

#if __CUDA_ARCH__ >= 800
#define FUSEDOPT_HARDWARE_BFLOAT16
FUSEDOPT_INLINE Bits to_bfloat16(Pack<float> value) {
  Bits stored;
#pragma unroll
  for (int i = 0; i < kLanes; i += 2) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(value[i + 1]), "f"(value[i]));
    stored.set(i, pair & 0xFFFF);
    stored.set(i + 1, pair >> 16);
  }
  return stored;
}
#endif

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
