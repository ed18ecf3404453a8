// The list of the formats of moments.
#pragma once

#include "kernel/moments/floats.h"
#include "kernel/operands.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class Rule, class Variant, class Window>
using MomentsAt = FloatMoments<Operands<Rule, Variant>, Window>;

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
