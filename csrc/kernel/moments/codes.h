// Adam's two moments in a byte each, with a header for every block of 128 elements.
//
// v keeps the upper bits of its float32 pattern, on a grid that spans its block:
//
//   bits(v) = base + (code << shift)        code 0 is zero, and code 255 is infinite
//
// The shift is the finest that fits, up to an eighth of a binade. What is still below the grid is
// raised to it, which can only make an update smaller. m is kept as m / sqrt(v), in int8 against
// the block's largest. That ratio is the update itself, so its size does not depend on the size of
// the gradients, and no rounding of v can make it explode. docs/precision.md has the drift.
#pragma once

#include "kernel/array.h"
#include "kernel/moments/moments.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

// The values of v that a block's codes stand for.
struct Grid {
  static constexpr uint32_t kFinest = 15, kCoarsest = 20;
  static constexpr uint32_t kTopCode = 254, kInfiniteCode = 255;
  static constexpr uint32_t kSmallest = 0x00800000;  // The smallest normal float.
  static constexpr uint32_t kHuge = 0x7F600000;      // From here on v counts as infinite.

  uint32_t base_and_shift;  // The base is a multiple of 2^shift, which leaves room for it.

  FUSEDOPT_INLINE uint32_t shift() const { return base_and_shift & 31; }
  FUSEDOPT_INLINE uint32_t base() const { return base_and_shift & ~31u; }
  // Spelt so that the compiler multiplies by it: a GPU has more room for that than for shifts.
  FUSEDOPT_INLINE uint32_t step() const { return 0x80000000 >> (31 - shift()); }
  FUSEDOPT_INLINE uint32_t lowest() const { return larger(base() + step(), kSmallest); }

  FUSEDOPT_INLINE Pack<float> value(Bits code) const {
    return bit_cast<float>(code * Bits(step()) + Bits(base()));
  }

  // From the patterns of the smallest nonzero and the largest finite value.
  FUSEDOPT_INLINE static Grid spanning(uint32_t low, uint32_t high) {
    high = larger(high, kSmallest);
    // Rounding can move each end outwards by a code.
    const uint32_t step = (high - smaller(larger(low, kSmallest), high)) / (kTopCode - 2);
    const uint32_t shift = smaller(bit_width(step | 1 << (kFinest - 1)), kCoarsest);
    const uint32_t top = ((high - 1) >> shift) + 1;
    return {(larger(top, kTopCode) - kTopCode) << shift | shift};
  }
};

struct alignas(8) BlockHeader {
  float scale;  // Of m / sqrt(v).
  Grid grid;
};

template <class Operands, class Window>
class CodedMoments {
 public:
  using Value = Moments<float, 2, /*kCoarse=*/true>;

  FUSEDOPT_INLINE CodedMoments(const Operands& row, const Window& window)
      : m_(fetch(window, row.moments[0])),
        v_(fetch(window, row.moments[1])),
        header_(window.has(0) ? header_of(row, window) : BlockHeader{}) {}

  FUSEDOPT_INLINE Value value() const {
    using P = Pack<float>;
    const Bits code = widen<uint8_t>(v_);
    P v = header_.grid.value(code);
    const P m = from_int8(widen<uint8_t>(m_)) * P(header_.scale) * quick_root(v);
    if (may_exceed(code - Bits(1), Grid::kTopCode - 1)) {
      v = select(code == Bits(0), P(0), select(code == Bits(Grid::kInfiniteCode), P(HUGE_VALF), v));
    }
    return {{m, v}, false};
  }

  // Zeros and infinities would add a fifth to the work of a kernel that has none to spare, so only
  // the blocks that have them pay for them.
  template <class Span>
  FUSEDOPT_INLINE static void store(const Operands& row, const Span& block,
                                    Value (&moments)[Span::kWindows]) {
    const Range range = range_of<false>(block, moments);
    if (block.anywhere(range.low == 0 || range.high > Grid::kHuge)) {
      store<true>(row, block, moments, range_of<true>(block, moments));
    } else {
      store<false>(row, block, moments, range);
    }
  }

 private:
  // The patterns of v, which order like their values.
  struct Range {
    uint32_t low, high;
  };

  template <bool kSpecial, class Span>
  FUSEDOPT_INLINE static Range range_of(const Span& block, const Value (&moments)[Span::kWindows]) {
    Bits low(~0u), high(0);
    for (const Value& each : moments) {
      const Bits bits = usable_bits<kSpecial>(each[1]);
      high = larger(high, bits);
      low = smaller(low, bits - Bits(kSpecial));  // A zero wraps round to above all the others.
    }
    return {~block.largest(low ^ Bits(~0u)) + kSpecial, block.largest(high)};
  }

  template <bool kSpecial, class Span>
  FUSEDOPT_INLINE static void store(const Operands& row, const Span& block,
                                    const Value (&moments)[Span::kWindows], Range range) {
    const Grid grid = Grid::spanning(range.low, range.high);
    // Rounded to the nearest, neither moment could decay by less than half a code. With random
    // thresholds they would wander, so a block's go round by the golden ratio, which spreads them
    // evenly over any run of updates.
    const uint32_t phase = uint32_t(number_of(block[0])) * 0xC13FA9A9 + row.c.noise.phase;
    Pack<float> ratios[Span::kWindows], largest(0);
    for (int i = 0; i < Span::kWindows; ++i) {
      ratios[i] = store_v<kSpecial>(row, block[i], grid, phase, moments[i]);
      largest = larger(largest, magnitude(ratios[i]));
    }
    // Within these bounds the scale and its reciprocal are finite.
    const uint32_t bounded =
        smaller(larger(block.largest(bit_cast<uint32_t>(largest)), 27u << 23), 227u << 23);
    const float scale = bit_cast<float>(Bits(bounded))[0] * (1.0f / 127);
    const Pack<float> inverse = quick_divide(Pack<float>(1), Pack<float>(scale));
    // Just under half a code either way, so that the largest cannot reach 128.
    const Pack<float> dither(float(int32_t(phase * 3)) * 0x1.ff8p-33f);
    for (int i = 0; i < Span::kWindows; ++i) {
      // In a float this large, the last byte is the nearest integer in two's complement.
      const Bits code =
          bit_cast<uint32_t>(mad(ratios[i], inverse, dither) + Pack<float>(0x1.8p23f));
      store_as<uint8_t>(block[i], {row.moments[0], DType::kInt8}, code);
    }
    if (block.leads()) header_of(row, block[0]) = {scale, grid};
  }

  FUSEDOPT_INLINE static Raw fetch(const Window& window, void* codes) {
    window.prefetch(codes, 1);
    return window.load(static_cast<const uint8_t*>(codes));
  }

  FUSEDOPT_INLINE static uint64_t number_of(const Window& window) {
    return uint64_t(window.index(0)) / kBlockElements;
  }

  FUSEDOPT_INLINE static BlockHeader& header_of(const Operands& row, const Window& window) {
    return static_cast<BlockHeader*>(row.moments[2])[number_of(window)];
  }

  FUSEDOPT_INLINE static Pack<float> from_int8(Bits code) {
    return bit_cast<float>(code ^ Bits(0x4B000080)) - Pack<float>(0x1p23f + 128);
  }

  // Zero for a NaN or an infinity, so that it has no say in its neighbours' grid.
  template <bool kSpecial>
  FUSEDOPT_INLINE static Bits usable_bits(Pack<float> v) {
    const Bits bits = bit_cast<uint32_t>(v);
    return kSpecial ? select(bits > Bits(Grid::kHuge), Bits(0), bits) : bits;
  }

  // Returns m / sqrt(v), with v as it will be read back.
  template <bool kSpecial>
  FUSEDOPT_INLINE static Pack<float> store_v(const Operands& row, const Window& window, Grid grid,
                                             uint32_t phase, const Value& moments) {
    const Bits bits = usable_bits<kSpecial>(moments[1]);
    const Bits raised = larger(bits, Bits(grid.lowest()));
    Bits code = (raised + Bits((phase >> (32 - grid.shift())) - grid.base())) >> grid.shift();
    Pack<float> ratio = quick_over_root(moments[0], grid.value(code));
    if constexpr (kSpecial) {
      const auto is_huge = bit_cast<uint32_t>(moments[1]) > Bits(Grid::kHuge);
      code = select(is_huge, Bits(Grid::kInfiniteCode), select(bits == Bits(0), Bits(0), code));
      ratio = select(bits == Bits(0), Pack<float>(0), ratio);
    }
    store_as<uint8_t>(window, {row.moments[1], DType::kUInt8}, code);
    return ratio;
  }

  const Raw m_, v_;
  const BlockHeader header_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
