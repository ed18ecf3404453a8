// What the 8-bit formats share: a byte for each element, and a header for every block of 128.
#pragma once

#include "kernel/array.h"
#include "kernel/moments/moments.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// Values whose float32 patterns are evenly spaced, which is even within a binade and logarithmic
// across them:
//
//   bits(value) = base + (code << shift)
struct Grid {
  uint32_t base_and_shift;  // The base is a multiple of 2^shift, which leaves room for it.

  FUSEDOPT_INLINE uint32_t shift() const { return base_and_shift & 31; }
  FUSEDOPT_INLINE uint32_t base() const { return base_and_shift & ~31u; }
  // Spelt so that the compiler multiplies by it: a GPU has more room for that than for shifts.
  FUSEDOPT_INLINE uint32_t step() const { return 0x80000000 >> (31 - shift()); }

  FUSEDOPT_INLINE Pack<float> value(Bits code) const {
    return bit_cast<float>(code * Bits(step()) + Bits(base()));
  }

  // Rounds up for as many of all phases as the pattern is near to the code above.
  FUSEDOPT_INLINE Bits code(Bits pattern, uint32_t phase) const {
    return (pattern + Bits((phase >> (32 - shift())) - base())) >> shift();
  }
};

struct alignas(8) BlockHeader {
  float scale;
  Grid grid;
};

template <class Window>
FUSEDOPT_INLINE uint64_t block_number(const Window& window) {
  return uint64_t(window.index(0)) / kBlockElements;
}

template <class Operands, class Window>
FUSEDOPT_INLINE BlockHeader& header_of(const Operands& row, const Window& window) {
  return static_cast<BlockHeader*>(row.moments[kHeaderArray])[block_number(window)];
}

template <class Operands, class Window>
FUSEDOPT_INLINE BlockHeader fetch_header(const Operands& row, const Window& window) {
  return window.has(0) ? header_of(row, window) : BlockHeader{};
}

template <class Window>
FUSEDOPT_INLINE Raw fetch_codes(const Window& window, const void* codes) {
  window.prefetch(codes, 1);
  return window.load(static_cast<const uint8_t*>(codes));
}

template <class Window>
FUSEDOPT_INLINE void store_codes(const Window& window, void* codes, Bits code) {
  window.store(static_cast<uint8_t*>(codes), narrow<uint8_t>(code));
}

// Rounded to the nearest, no moment could move by less than half a code. With random thresholds
// they would wander, so a block's go round by the golden ratio, which spreads them evenly over any
// run of updates.
template <class Operands, class Span>
FUSEDOPT_INLINE uint32_t phase_of(const Operands& row, const Span& block) {
  return uint32_t(block_number(block[0])) * 0xC13FA9A9 + row.c.noise.phase;
}

FUSEDOPT_INLINE float from_pattern(uint32_t pattern) { return bit_cast<float>(Bits(pattern))[0]; }

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
