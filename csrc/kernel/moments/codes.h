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
  FUSEDOPT_INLINE uint32_t lowest() const { return larger(base() + (1 << shift()), kSmallest); }

  FUSEDOPT_INLINE Pack<float> value(Bits code) const {
    return bit_cast<float>(code * Bits(1 << shift()) + Bits(base()));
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
    const Bits code = widen<uint8_t>(v_);
    const Pack<float> v = header_.grid.value(code);
    const Pack<float> m =
        from_int8(widen<uint8_t>(m_)) * Pack<float>(header_.scale) * quick_root(v);
    const Pack<float> finite = select(code == Bits(0), Pack<float>(0), v);
    return {{m, select(code == Bits(Grid::kInfiniteCode), Pack<float>(HUGE_VALF), finite)}, false};
  }

  template <class Span>
  FUSEDOPT_INLINE static void store(const Operands& row, const Span& block,
                                    Value (&moments)[Span::kWindows]) {
    // Patterns order like their values. Zero, less one, wraps round to above all the others.
    Bits high(0), below_low(~0u);
    for (const Value& each : moments) {
      high = larger(high, finite_bits(each[1]));
      below_low = smaller(below_low, finite_bits(each[1]) - Bits(1));
    }
    const Grid grid =
        Grid::spanning(~block.largest(below_low ^ Bits(~0u)) + 1, block.largest(high));

    Pack<float> ratios[Span::kWindows], largest(0x1p-100f);  // So that it has a reciprocal.
    for (int i = 0; i < Span::kWindows; ++i) {
      ratios[i] = store_v(row, block[i], grid, moments[i]);
      largest = larger(largest, magnitude(ratios[i]));
    }
    const float scale =
        bit_cast<float>(Bits(block.largest(bit_cast<uint32_t>(largest))))[0] * (1.0f / 127);
    const Pack<float> inverse = quick_divide(Pack<float>(1), Pack<float>(scale));
    for (int i = 0; i < Span::kWindows; ++i) {
      // In a float this large, the last byte is the nearest integer in two's complement.
      const Bits code = bit_cast<uint32_t>(mad(ratios[i], inverse, Pack<float>(0x1.8p23f)));
      store_as<uint8_t>(block[i], {row.moments[0], DType::kInt8}, code);
    }
    if (block.leads()) header_of(row, block[0]) = {scale, grid};
  }

 private:
  FUSEDOPT_INLINE static Raw fetch(const Window& window, void* codes) {
    window.prefetch(codes, 1);
    return window.load(static_cast<const uint8_t*>(codes));
  }

  FUSEDOPT_INLINE static BlockHeader& header_of(const Operands& row, const Window& window) {
    return static_cast<BlockHeader*>(row.moments[2])[uint64_t(window.index(0)) / kBlockElements];
  }

  FUSEDOPT_INLINE static Pack<float> from_int8(Bits code) {
    return bit_cast<float>(code ^ Bits(0x4B000080)) - Pack<float>(0x1p23f + 128);
  }

  // Zero for a NaN or an infinity, so that it has no say in its neighbours' grid.
  FUSEDOPT_INLINE static Bits finite_bits(Pack<float> v) {
    const Bits bits = bit_cast<uint32_t>(v);
    return select(bits > Bits(Grid::kHuge), Bits(0), bits);
  }

  // Returns m / sqrt(v), with v as it will be read back.
  FUSEDOPT_INLINE static Pack<float> store_v(const Operands& row, const Window& window, Grid grid,
                                             const Value& moments) {
    // To the nearest, v would stop decaying. With independent noise it would wander, so each
    // element's thresholds are a golden-ratio sequence in time, which spreads them evenly.
    const Bits phase = window.low_indices() * Bits(0xC13FA9A9) + Bits(row.c.noise.phase);
    const Bits bits = finite_bits(moments[1]);
    const Bits raised = larger(bits, Bits(grid.lowest()));
    const Bits code = (raised - Bits(grid.base()) + (phase >> (32 - grid.shift()))) >> grid.shift();
    const Bits special = select(bit_cast<uint32_t>(moments[1]) > Bits(Grid::kHuge),
                                Bits(Grid::kInfiniteCode), Bits(0));
    store_as<uint8_t>(window, {row.moments[1], DType::kUInt8},
                      select(bits == Bits(0), special, code));

    const Pack<float> ratio = quick_divide(moments[0], quick_root(grid.value(code)));
    const Pack<float> finite =
        select(Pack<float>(HUGE_VALF) > magnitude(ratio), ratio, Pack<float>(0));
    return select(bits == Bits(0), Pack<float>(0), finite);
  }

  const Raw m_, v_;
  const BlockHeader header_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
