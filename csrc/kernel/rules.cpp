#include "kernel/rules.h"

#include "core/executor.h"

namespace fusedopt {

std::vector<RuleFacts> describe_rules() {
  std::vector<RuleFacts> facts;
  Rules::for_each([&](auto rule) {
    using Rule = decltype(rule);
    facts.push_back({Rule::kName, Rule::Numbers::kFields, Rule::kMoments, Rule::kMostMoments,
                     Rule::kLayerwise});
  });
  return facts;
}

}  // namespace fusedopt
