// The list of update rules. Each gets kernels for every processor and layout by being named here.
#pragma once

#include <cstring>
#include <stdexcept>

#include "kernel/rules/adagrad.h"
#include "kernel/rules/adam.h"
#include "kernel/rules/lamb.h"
#include "kernel/rules/lion.h"
#include "kernel/rules/muon.h"
#include "kernel/rules/sgd.h"

namespace fusedopt {
inline namespace FUSEDOPT_TARGET {

template <class... Rule>
struct RuleList {
  template <class Visitor>
  static void for_each(Visitor&& visitor) {
    (visitor(Rule{}), ...);
  }

  template <class Visitor>
  static void visit(const char* name, Visitor&& visitor) {
    if (!((std::strcmp(name, Rule::kName) == 0 && (visitor(Rule{}), true)) || ...)) {
      throw std::invalid_argument("unknown update rule");
    }
  }
};

using Rules = RuleList<Adam, Lamb, Lion, Adagrad, Sgd, Muon>;

}  // namespace FUSEDOPT_TARGET
}  // namespace fusedopt
