// Conversions to bf16 and fp16, to the nearest value or at random.
#pragma once

#include <cstdint>

#include "core/layout.h"
#include "kernel/arithmetic.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

FUSEDOPT_INLINE Pack<float> from_bfloat16(Bits stored) { return bit_cast<float>(stored << 16); }

// Adds `carry`, which is below 2^16, to the bits and keeps the upper half. The carry could turn a
// NaN into an infinity or a zero, so NaN has a case of its own.
FUSEDOPT_INLINE Bits carry_into_bfloat16(Pack<float> value, Bits carry) {
  const Bits upper = (bit_cast<uint32_t>(value) + carry) >> 16;
  return select(value == value, upper, Bits(0x7FFF));
}

#ifndef FUSEDOPT_HARDWARE_BFLOAT16
FUSEDOPT_INLINE Bits to_bfloat16(Pack<float> value) {
  const Bits odd = (bit_cast<uint32_t>(value) >> 16) & Bits(1);
  return carry_into_bfloat16(value, Bits(0x7FFF) + odd);
}
#endif

// Likewise with a carry below 2^13, for the 13 bits that fp16 lacks. Its subnormal numbers are as
// far apart as those of its lowest binade, so they are lifted there meanwhile. What is beyond its
// range rounds to the nearest, so that no weight overflows by chance.
FUSEDOPT_INLINE Bits carry_into_float16(Pack<float> value, Bits carry) {
  using P = Pack<float>;
  const P size = magnitude(value), lowest_binade(0x1p-14f);
  const P lift = select(lowest_binade > size, lowest_binade, P(0));
  const P lifted = bit_cast<float>((bit_cast<uint32_t>(size + lift) + carry) & Bits(~0x1FFFu));
  const Bits sign = bit_cast<uint32_t>(value) & Bits(0x80000000);
  const P rounded = bit_cast<float>(bit_cast<uint32_t>(lifted - lift) | sign);
  return to_float16(select(P(65504) > size, rounded, value));
}

// How one array's narrow stores round.
struct Rounding {
  bool stochastic;
  Bits noise;  // Uniform below 2^16.

  FUSEDOPT_INLINE Bits bfloat16(Pack<float> value) const {
    return stochastic ? carry_into_bfloat16(value, noise) : to_bfloat16(value);
  }
  FUSEDOPT_INLINE Bits float16(Pack<float> value) const {
    return stochastic ? carry_into_float16(value, noise >> 3) : to_float16(value);
  }
};

// Nothing that differs between data-parallel ranks, or after a restart, goes into it.
struct NoiseKey {
  uint32_t low, high;
  uint32_t phase;  // Goes round by the golden ratio with every update.

  FUSEDOPT_INLINE static NoiseKey of(uint64_t seed, uint32_t index, uint64_t count) {
    const uint64_t of_tensor = scramble(scramble(~seed) + index), key = scramble(of_tensor + count);
    return {uint32_t(key), uint32_t(key >> 32), uint32_t(of_tensor + count * 0x9E3779B9)};
  }

  // A bijection that spreads every input bit over the word (the SplitMix64 finalizer).
  FUSEDOPT_INLINE static uint64_t scramble(uint64_t bits) {
    bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9;
    bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EB;
    return bits ^ (bits >> 31);
  }
};

// Random bits for each element, as a function of the row's key and the element's number alone, so
// they do not depend on threads, blocks or alignment and need no state. The multipliers are
// those of Chris Wellons's "lowbias32".
class Noise {
 public:
  template <class Window>
  FUSEDOPT_INLINE Noise(bool stochastic, const NoiseKey& key, const Window& window)
      : stochastic_(stochastic), first_(0), second_(0) {
    if (!stochastic) return;
    const uint32_t salt = key.high + uint32_t(window.index(0) >> 32);
    first_ = mix(mix(window.low_indices() + Bits(key.low), 0x7FEB352D) ^ Bits(salt), 0x846CA68B);
    first_ = first_ ^ (first_ >> 16);
    second_ = mix(first_ * Bits(0x7FEB352D), 0x846CA68B);
  }

  FUSEDOPT_INLINE Rounding for_param() const { return {stochastic_, first_ >> 16}; }
  // AMSGrad's maximum shares its bits with the moment before it, and so stays at or above that.
  FUSEDOPT_INLINE Rounding for_moment(int number) const {
    return {stochastic_, number == 0 ? first_ & Bits(0xFFFF) : second_ >> 16};
  }

  // For the weights beside 8-bit moments, whose kernels have no time to hash every element. Each
  // block draws a and b, and element i takes the upper half of a + b * i. Any two elements are
  // still independent (Dietzfelbinger's multiply-add-shift), so sums of errors keep their variance.
  template <class Window>
  FUSEDOPT_INLINE static Rounding by_block(bool stochastic, const NoiseKey& key,
                                           const Window& window) {
    if (!stochastic) return {false, Bits(0)};
    const auto block = uint32_t(uint64_t(window.index(0)) / kBlockElements);
    const uint32_t a = mix(mix(block + key.low, 0x7FEB352D) ^ key.high, 0x846CA68B);
    const uint32_t b = mix(mix(a, 0x846CA68B), 0x7FEB352D);
    return {true, (Bits(a) + Bits(b) * window.low_indices()) >> 16};
  }

 private:
  template <class Words>
  FUSEDOPT_INLINE static Words mix(Words bits, uint32_t multiplier) {
    return (bits ^ (bits >> 16)) * Words(multiplier);
  }

  bool stochastic_;
  Bits first_, second_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
