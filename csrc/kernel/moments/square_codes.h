// A moment of squares in a byte: the upper bits of its float32 pattern, on a grid that spans its
// block. Code 0 is zero, and code 255 is infinite.
//
// The grid is the finest that fits, up to an eighth of a binade. What is still below it is raised
// to it, which can only make an update smaller. docs/precision.md has the drift.
#pragma once

#include <type_traits>

#include "kernel/moments/block.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {
namespace squares {

constexpr uint32_t kFinest = 15, kCoarsest = 20;
constexpr uint32_t kTopCode = 254, kInfiniteCode = 255;
constexpr uint32_t kSmallest = 0x00800000;  // The smallest normal float.
constexpr uint32_t kHuge = 0x7F600000;      // From here on a value counts as infinite.

// Zeros and infinities would add a fifth to the work of a kernel that has none to spare, so only
// the blocks that have them pay for them. Those are the special ones.
FUSEDOPT_INLINE Pack<float> with_special_values(Bits code, Pack<float> on_grid) {
  using P = Pack<float>;
  if (!may_exceed(code - Bits(1), kTopCode - 1)) return on_grid;
  return select(code == Bits(0), P(0), select(code == Bits(kInfiniteCode), P(HUGE_VALF), on_grid));
}

// Zero for a NaN or an infinity, so that it has no say in its neighbours' grid.
template <bool kSpecial>
FUSEDOPT_INLINE Bits usable_pattern(Pack<float> v) {
  const Bits bits = bit_cast<uint32_t>(v);
  return kSpecial ? select(bits > Bits(kHuge), Bits(0), bits) : bits;
}

// The patterns of a block's smallest and largest value, which order like those.
struct Range {
  uint32_t low, high;

  template <bool kSpecial, class Span, class Moments>
  FUSEDOPT_INLINE static Range of(const Span& block, const Moments (&moments)[Span::kWindows]) {
    Bits low(~0u), high(0);
    for (const Moments& each : moments) {
      const Bits bits = usable_pattern<kSpecial>(each[Moments::kCount - 1]);
      high = larger(high, bits);
      low = smaller(low, bits - Bits(kSpecial));  // A zero wraps round to above all the others.
    }
    return {~block.largest(low ^ Bits(~0u)) + kSpecial, block.largest(high)};
  }

  FUSEDOPT_INLINE Grid grid() const {
    const uint32_t most = larger(high, kSmallest);
    // Rounding can move each end outwards by a code.
    const uint32_t step = (most - smaller(larger(low, kSmallest), most)) / (kTopCode - 2);
    const uint32_t shift = smaller(bit_width(step | 1 << (kFinest - 1)), kCoarsest);
    const uint32_t top = ((most - 1) >> shift) + 1;
    return {(larger(top, kTopCode) - kTopCode) << shift | shift};
  }
};

// Calls use(grid, is_special) for the last of the moments. The second argument is a constant.
template <class Span, class Moments, class Use>
FUSEDOPT_INLINE void with_grid(const Span& block, const Moments (&moments)[Span::kWindows],
                               Use use) {
  const Range range = Range::of<false>(block, moments);
  if (block.anywhere(range.low == 0 || range.high > kHuge)) {
    use(Range::of<true>(block, moments).grid(), std::true_type{});
  } else {
    use(range.grid(), std::false_type{});
  }
}

// Writes a window's codes. Returns the values that will be read back, but for the special ones.
template <bool kSpecial, class Window>
FUSEDOPT_INLINE Pack<float> store(const Window& window, void* codes, Pack<float> v, Grid grid,
                                  uint32_t phase) {
  const Bits bits = usable_pattern<kSpecial>(v);
  const uint32_t lowest = larger(grid.base() + grid.step(), kSmallest);
  Bits code = grid.code(larger(bits, Bits(lowest)), phase);
  const Pack<float> rounded = grid.value(code);
  if constexpr (kSpecial) {
    const auto is_huge = bit_cast<uint32_t>(v) > Bits(kHuge);
    code = select(is_huge, Bits(kInfiniteCode), select(bits == Bits(0), Bits(0), code));
  }
  store_codes(window, codes, code);
  return rounded;
}

}  // namespace squares

// The format of a rule that has no other moment, as Adagrad.
template <class Operands, class Window>
class SquareCodes {
 public:
  using Value = Moments<float, 1, /*kCoarse=*/true>;

  FUSEDOPT_INLINE SquareCodes(const Operands& row, const Window& window)
      : codes_(fetch_codes(window, row.moments[0])), grid_(fetch_header(row, window).grid) {}

  FUSEDOPT_INLINE Value value() const {
    const Bits code = widen<uint8_t>(codes_);
    return {{squares::with_special_values(code, grid_.value(code))}, true};
  }

  template <class Span>
  FUSEDOPT_INLINE static void store(const Operands& row, const Span& block,
                                    Value (&moments)[Span::kWindows]) {
    squares::with_grid(block, moments, [&](Grid grid, auto is_special) FUSEDOPT_LAMBDA {
      const uint32_t phase = phase_of(row, block);
      for (int i = 0; i < Span::kWindows; ++i) {
        squares::store<decltype(is_special)::value>(block[i], row.moments[0], moments[i][0], grid,
                                                    phase);
      }
      if (block.leads()) header_of(row, block[0]) = {0, grid};
    });
  }

 private:
  const Raw codes_;
  const Grid grid_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
