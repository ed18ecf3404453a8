// The layouts that get kernels of their own.
//
// Kernels are written against a Layout value. A Fixed variant makes that value a constant, which
// folds every dtype branch away. The two Any variants read it from the row and serve the rest, so
// that options combine freely while the number of kernels stays small.
#pragma once

#include <cstdint>
#include <type_traits>

#include "core/table.h"

namespace fusedopt {

template <DType kParam, DType kState, Format kFormat = Format::kPlain, DType kExtra = kParam,
          bool kStochastic = false>
struct Fixed {
  using Real = float;
  static constexpr bool kFixed = true;
  static constexpr int kWidestElement = size_of(kState);
  static constexpr bool kLayerwise =
      kState == DType::kFloat32 && (kFormat == Format::kPlain || kFormat == Format::kRemainder);

  FUSEDOPT_ANYWHERE static constexpr Layout layout(const Layout&) {
    return {kParam, kParam, kState, kFormat, kExtra, kStochastic, false, false};
  }
  static bool serves(const Layout& wanted) { return wanted == layout(wanted); }
};

template <class Arithmetic>
struct Any {
  using Real = Arithmetic;
  static constexpr bool kFixed = false;
  static constexpr int kWidestElement = sizeof(Real);
  static constexpr bool kLayerwise = true;

  FUSEDOPT_ANYWHERE static constexpr Layout layout(const Layout& actual) { return actual; }
  static constexpr bool serves(const Layout& wanted) {
    return wanted.needs_double() == std::is_same_v<Real, double>;
  }
};

// Layer-wise rules take three kernels a variant, so only their commonest layouts get their own.
template <class Rule, class Variant>
using VariantFor =
    std::conditional_t<Rule::kLayerwise && !Variant::kLayerwise, Any<float>, Variant>;

template <class... Variant>
struct VariantList {
  // The position of the first variant that serves `layout`.
  static uint8_t find(const Layout& layout) {
    uint8_t position = 0;
    static_cast<void>(((Variant::serves(layout) || (++position, false)) || ...));
    return position;
  }

  template <class Visitor>
  static void visit(uint8_t position, Visitor&& visitor) {
    uint8_t candidate = 0;
    ((candidate++ == position ? visitor(Variant{}) : void()), ...);
  }
};

// Any<double> stays last: the GPU's workspace counts on it.
using Variants =
    VariantList<Fixed<DType::kFloat32, DType::kFloat32>, Fixed<DType::kBFloat16, DType::kBFloat16>,
                Fixed<DType::kBFloat16, DType::kFloat32, Format::kRemainder, DType::kInt16>,
                Fixed<DType::kFloat32, DType::kFloat32, Format::kMirror, DType::kBFloat16>,
                Fixed<DType::kFloat16, DType::kFloat32, Format::kMaster, DType::kFloat32>,
                Fixed<DType::kBFloat16, DType::kBFloat16, Format::kPlain, DType::kBFloat16, true>,
                Any<float>, Any<double>>;

}  // namespace fusedopt
