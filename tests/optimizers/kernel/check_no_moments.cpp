// A rule may keep no array at all. This one is plain descent, through the passes that all share.
#include <cstdio>

#include "cpu/simd/window.h"
#include "kernel/passes.h"
#include "kernel/rules/rule.h"

using namespace fusedopt;

struct Descent {
  static constexpr int kMoments = 0, kMostMoments = 0;

  template <class Real>
  struct Factors {};

  template <class Real, class Moments>
  static Pack<Real> advance(const Factors<Real>&, Moments&, Pack<Real>, Pack<Real> g) {
    return g;
  }
};

int main() {
  float weights[] = {1, 2, 3}, grads[] = {2, 4, -8};
  Row row{};
  row.param = weights, row.grad = grads, row.length = 3;
  const Coefficients<Descent, float> c{1, 0.25f, {}, {}, 0};
  update_pass(Operands<Descent, Dense>(row, nullptr, c), Window<false>{0, 3});
  update_pass(Operands<Descent, Any<float>>(row, nullptr, c), Window<false>{0, 3});
  std::printf("%g %g %g\n", weights[0], weights[1], weights[2]);
}
