// A momentum in a byte: its sign, and seven bits of its size on a grid that starts at 1.
//
//   |m| = scale * (grid.value(code) - 1)        the block's largest has code 127
//
// The even grid fills one binade, so its codes are evenly spaced. That suits SGD, whose update is
// the momentum. Lion takes its sign, which counts as much in a small element as in a large one. So
// its blocks take a grid of 4 binades, or of 16 where their elements lie far apart.
#pragma once

#include "kernel/moments/block.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class Operands, class Window, bool kIsEven>
class SignedCodes {
 public:
  using Value = Moments<float, 1, /*kCoarse=*/true>;

  FUSEDOPT_INLINE SignedCodes(const Operands& row, const Window& window)
      : codes_(fetch_codes(window, row.moments[0])), header_(fetch_header(row, window)) {}

  FUSEDOPT_INLINE Value value() const {
    using P = Pack<float>;
    const Bits code = widen<uint8_t>(codes_);
    const P size =
        mad(header_.grid.value(code & Bits(kTopCode)), P(header_.scale), P(-header_.scale));
    return {{bit_cast<float>(bit_cast<uint32_t>(size) | ((code << 24) & Bits(kSign)))}, true};
  }

  template <class Span>
  FUSEDOPT_INLINE static void store(const Operands& row, const Span& block,
                                    Value (&moments)[Span::kWindows]) {
    using P = Pack<float>;
    uint32_t largest = largest_pattern(block, moments);
    if (block.anywhere(largest > kHuge)) {
      // It has reached its weight already, and must not take its neighbours' precision too.
      for (Value& m : moments) m[0] = select(pattern_of(m) > Bits(kHuge), P(0), m[0]);
      largest = largest_pattern(block, moments);
    }
    largest = larger(largest, kTiny);
    const Grid grid{kOne | (kIsEven ? kEven : shift_for(block, moments, largest))};
    const P span = grid.value(Bits(kTopCode)) - P(1), most(from_pattern(largest));
    const P inverse = quick_divide(span, most);
    // A little less than a whole code, so that the largest cannot reach 128.
    const uint32_t whole = phase_of(row, block), phase = whole - (whole >> 9) + (1u << 22);
    for (int i = 0; i < Span::kWindows; ++i) {
      const P m = moments[i][0], lifted = mad(magnitude(m), inverse, P(1));
      const Bits sign = (bit_cast<uint32_t>(m) >> 24) & Bits(kSign >> 24);
      store_codes(block[i], row.moments[0], grid.code(bit_cast<uint32_t>(lifted), phase) | sign);
    }
    if (block.leads()) header_of(row, block[0]) = {quick_divide(most, span)[0], grid};
  }

 private:
  static constexpr uint32_t kEven = 16, kNarrow = 18, kWide = 20;  // The shifts of those grids.
  static constexpr uint32_t kTopCode = 127;
  static constexpr uint32_t kSign = 0x80000000, kOne = 127 << 23;
  // Between these the scale, its reciprocal and every value are normal numbers.
  static constexpr uint32_t kTiny = 27 << 23, kHuge = 247 << 23;

  FUSEDOPT_INLINE static Bits pattern_of(const Value& m) {
    return bit_cast<uint32_t>(m[0]) & Bits(~kSign);
  }

  template <class Span>
  FUSEDOPT_INLINE static uint32_t largest_pattern(const Span& block,
                                                  const Value (&moments)[Span::kWindows]) {
    Bits most(0);
    for (const Value& m : moments) most = larger(most, pattern_of(m));
    return block.largest(most);
  }

  // In a block of normally distributed elements, the smallest lies about 9 binades below the
  // largest.
  template <class Span>
  FUSEDOPT_INLINE static uint32_t shift_for(const Span& block,
                                            const Value (&moments)[Span::kWindows],
                                            uint32_t largest) {
    Bits negated(0);  // A zero stays below all the others.
    for (const Value& m : moments) negated = larger(negated, Bits(0) - pattern_of(m));
    const uint32_t gap = largest + block.largest(negated);
    return gap < 14 << 23 ? kNarrow : kWide;
  }

  const Raw codes_;
  const BlockHeader header_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
