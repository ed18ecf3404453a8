// Adam's two moments in a byte each.
//
// v is coded as in square_codes.h. m is kept as m / sqrt(v), in int8 against the block's largest.
// That ratio is the update itself, so its size does not depend on the size of the gradients, and no
// rounding of v can make it explode. docs/precision.md has the drift.
#pragma once

#include "kernel/moments/square_codes.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class Operands, class Window>
class AdamCodes {
 public:
  using Value = Moments<float, 2, /*kCoarse=*/true>;

  FUSEDOPT_INLINE AdamCodes(const Operands& row, const Window& window)
      : m_(fetch_codes(window, row.moments[0])),
        v_(fetch_codes(window, row.moments[1])),
        header_(fetch_header(row, window)) {}

  FUSEDOPT_INLINE Value value() const {
    using P = Pack<float>;
    const Bits code = widen<uint8_t>(v_);
    const P v = header_.grid.value(code);
    const P m = from_int8(widen<uint8_t>(m_)) * P(header_.scale) * quick_root(v);
    return {{m, squares::with_special_values(code, v)}, false};
  }

  template <class Span>
  FUSEDOPT_INLINE static void store(const Operands& row, const Span& block,
                                    Value (&moments)[Span::kWindows]) {
    squares::with_grid(block, moments, [&](Grid grid, auto is_special) FUSEDOPT_LAMBDA {
      store<decltype(is_special)::value>(row, block, moments, grid);
    });
  }

 private:
  template <bool kSpecial, class Span>
  FUSEDOPT_INLINE static void store(const Operands& row, const Span& block,
                                    const Value (&moments)[Span::kWindows], Grid grid) {
    using P = Pack<float>;
    const uint32_t phase = phase_of(row, block);
    P ratios[Span::kWindows], largest(0);
    for (int i = 0; i < Span::kWindows; ++i) {
      const P m = moments[i][0], v = moments[i][1];
      const P stored_v = squares::store<kSpecial>(block[i], row.moments[1], v, grid, phase);
      ratios[i] = quick_over_root(m, stored_v);
      if constexpr (kSpecial) {
        ratios[i] = select(squares::usable_pattern<true>(v) == Bits(0), P(0), ratios[i]);
      }
      largest = larger(largest, magnitude(ratios[i]));
    }
    // Within these bounds the scale and its reciprocal are finite.
    const uint32_t bounded =
        smaller(larger(block.largest(bit_cast<uint32_t>(largest)), 27u << 23), 227u << 23);
    const float scale = from_pattern(bounded) * (1.0f / 127);
    const P inverse = quick_divide(P(1), P(scale));
    // Just under half a code either way, so that the largest cannot reach 128.
    const P dither(float(int32_t(phase * 3)) * 0x1.ff8p-33f);
    for (int i = 0; i < Span::kWindows; ++i) {
      // In a float this large, the last byte is the nearest integer in two's complement.
      const P code = mad(ratios[i], inverse, dither) + P(0x1.8p23f);
      store_codes(block[i], row.moments[0], bit_cast<uint32_t>(code));
    }
    if (block.leads()) header_of(row, block[0]) = {scale, grid};
  }

  FUSEDOPT_INLINE static Pack<float> from_int8(Bits code) {
    return bit_cast<float>(code ^ Bits(0x4B000080)) - Pack<float>(0x1p23f + 128);
  }

  const Raw m_, v_;
  const BlockHeader header_;
};

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
