// Which kernel serves a layout.
//
// Kernels are written against a Layout value, and a variant says how much of it is a constant. The
// compiler folds the branches on those fields away, so options combine freely while the number of
// kernels stays small.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <type_traits>
#include <utility>

#include "core/table.h"

namespace fusedopt {

// Knows the whole layout, and is straight-line code. A rule lists those that it wants.
template <DType kParam, DType kMoments, Weights kWeights = Weights::kPlain, DType kExtra = kParam,
          bool kStochastic = false>
struct Fixed {
  using Real = float;
  static constexpr bool kDense = true, kFixed = true, kCoded = kMoments == DType::kInt8;
  static constexpr bool kOnlyNarrow = size_of(kParam) < 4 && size_of(kMoments) < 4;
  template <class Rule>
  static constexpr int kMostMoments = Rule::kMoments;

  template <class Rule>
  FUSEDOPT_ANYWHERE static constexpr Layout layout(const Layout&) {
    return {kParam, kParam, kWeights, kExtra, kMoments, Rule::kMoments, kStochastic, false};
  }
  template <class Rule>
  static bool serves(const Layout& wanted) {
    return wanted == layout<Rule>(wanted);
  }
};

// Reads the dtypes from the row, but leaves out what costs registers: strides, float64 and a rule's
// optional moment.
struct Dense {
  using Real = float;
  static constexpr bool kDense = true, kFixed = false, kCoded = false, kOnlyNarrow = false;
  template <class Rule>
  static constexpr int kMostMoments = Rule::kMoments;

  template <class Rule>
  FUSEDOPT_ANYWHERE static constexpr Layout layout(Layout actual) {
    actual.moment_count = Rule::kMoments;
    actual.strided = false;
    return actual;
  }
  template <class Rule>
  static bool serves(const Layout& wanted) {
    return wanted == layout<Rule>(wanted) && !wanted.needs_double() && !wanted.is_coded();
  }
};

// One of those two, for the layouts that have the rule's optional moment.
template <class Variant>
struct WithOptional : Variant {
  template <class Rule>
  static constexpr int kMostMoments = Rule::kMostMoments;

  template <class Rule>
  FUSEDOPT_ANYWHERE static constexpr Layout layout(const Layout& actual) {
    Layout known = Variant::template layout<Rule>(actual);
    known.moment_count = Rule::kMostMoments;
    return known;
  }
  template <class Rule>
  static bool serves(Layout wanted) {
    const bool has_it = std::exchange(wanted.moment_count, Rule::kMoments) == Rule::kMostMoments;
    return has_it && Variant::template serves<Rule>(wanted);
  }
};

// Serves the rest.
template <class Arithmetic>
struct Any {
  using Real = Arithmetic;
  static constexpr bool kDense = false, kFixed = false, kCoded = false, kOnlyNarrow = false;
  template <class Rule>
  static constexpr int kMostMoments = Rule::kMostMoments;

  template <class Rule>
  FUSEDOPT_ANYWHERE static constexpr Layout layout(const Layout& actual) {
    return actual;
  }
  template <class Rule>
  static bool serves(const Layout& wanted) {
    return wanted.needs_double() == std::is_same_v<Real, double> && !wanted.is_coded();
  }
};

// A rule that lists it takes 8-bit moments.
struct AnyCoded : Any<float> {
  static constexpr bool kCoded = true;

  template <class Rule>
  static bool serves(const Layout& wanted) {
    return wanted.is_coded();
  }
};

template <class... Variant>
struct VariantList {
  // The position of the first variant that serves `layout`.
  template <class Rule>
  static uint8_t find(const Layout& layout) {
    uint8_t position = 0;
    static_cast<void>(((Variant::template serves<Rule>(layout) || (++position, false)) || ...));
    if (position == sizeof...(Variant)) throw std::invalid_argument("the rule has no such format");
    return position;
  }

  template <class Visitor>
  static void visit(uint8_t position, Visitor&& visitor) {
    uint8_t candidate = 0;
    ((candidate++ == position ? visitor(Variant{}) : void()), ...);
  }
};

// A rule's own variants, and then those that every rule has.
template <class... Own>
using WithKernelsFor = VariantList<Own..., Dense, Any<float>, Any<double>>;

// The layouts that most training runs have.
using Float32 = Fixed<DType::kFloat32, DType::kFloat32>;
using BFloat16 = Fixed<DType::kBFloat16, DType::kBFloat16>;
using BFloat16Stochastic =
    Fixed<DType::kBFloat16, DType::kBFloat16, Weights::kPlain, DType::kBFloat16, true>;
using BFloat16Master = Fixed<DType::kBFloat16, DType::kFloat32, Weights::kRemainder, DType::kInt16>;
using Float16Master = Fixed<DType::kFloat16, DType::kFloat32, Weights::kMaster, DType::kFloat32>;
using Float32Mirrored = Fixed<DType::kFloat32, DType::kFloat32, Weights::kMirror, DType::kBFloat16>;

using Float32Coded = Fixed<DType::kFloat32, DType::kInt8>;
using BFloat16Coded = Fixed<DType::kBFloat16, DType::kInt8>;
using BFloat16StochasticCoded =
    Fixed<DType::kBFloat16, DType::kInt8, Weights::kPlain, DType::kBFloat16, true>;
using BFloat16MasterCoded =
    Fixed<DType::kBFloat16, DType::kInt8, Weights::kRemainder, DType::kInt16>;
using BFloat16Master24Coded =
    Fixed<DType::kBFloat16, DType::kInt8, Weights::kByteRemainder, DType::kInt8>;
using BFloat16Master24StochasticCoded =
    Fixed<DType::kBFloat16, DType::kInt8, Weights::kByteRemainder, DType::kInt8, true>;

}  // namespace fusedopt
