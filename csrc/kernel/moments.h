// The list of the formats of moments.
#pragma once

#include <type_traits>

#include "kernel/moments/adam_codes.h"
#include "kernel/moments/floats.h"
#include "kernel/moments/signed_codes.h"
#include "kernel/moments/square_codes.h"
#include "kernel/operands.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <Coding kCoding, class Operands, class Window>
using CodedMoments = std::conditional_t<
    kCoding == Coding::kAdam, AdamCodes<Operands, Window>,
    std::conditional_t<kCoding == Coding::kSquares, SquareCodes<Operands, Window>,
                       SignedCodes<Operands, Window, kCoding == Coding::kEven>>>;

template <class Rule, class Variant, class Window>
using MomentsAt = std::conditional_t<Variant::kCoded,
                                     CodedMoments<Rule::kCoding, Operands<Rule, Variant>, Window>,
                                     FloatMoments<Operands<Rule, Variant>, Window>>;

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
