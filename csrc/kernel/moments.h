// The list of the formats of moments.
#pragma once

#include <type_traits>

#include "kernel/moments/codes.h"
#include "kernel/moments/floats.h"
#include "kernel/operands.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class Rule, class Variant, class Window>
using MomentsAt = std::conditional_t<Variant::kCoded, CodedMoments<Operands<Rule, Variant>, Window>,
                                     FloatMoments<Operands<Rule, Variant>, Window>>;

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
