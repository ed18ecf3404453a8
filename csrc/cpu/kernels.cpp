#include "cpu/kernels.h"

#include "cpu/simd/window.h"
#include "kernel/passes.h"
#include "kernel/rules.h"
#include "kernel/variants.h"

namespace fusedopt::cpu {
namespace {

#define FUSEDOPT_INLINE_LAMBDA __attribute__((always_inline))

template <class Visitor>
FUSEDOPT_INLINE void for_each_window(const Tile& tile, Visitor visit) {
  const int64_t end = tile.end;
  int64_t first = tile.begin;
  for (; first + kLanes <= end; first += kLanes) visit(Window<true>{first});
  if (first < end) visit(Window<false>{first, int(end - first)});
}

template <class Variant, class Visitor>
FUSEDOPT_INLINE void for_each_elements(const Tile& tile, Visitor visit) {
  // Copies, which the compiler knows that no store can change, stay in registers.
  const Row row = tile.row;
  const Dim* const dims = tile.dims;
  const auto c = tile.coefficients.as<typename Variant::Real>();
  for_each_window(tile, [&](auto window) FUSEDOPT_INLINE_LAMBDA {
    visit(Elements<Variant, decltype(window)>(row, dims, c, window));
  });
}

// A float that has grown far beyond its addends rounds their low bits away, and does so with a
// bias when they are squares of 16-bit values. So the lanes are emptied into a double in runs.
template <class Real>
class SumOfSquares {
 public:
  FUSEDOPT_INLINE void add(Pack<Real> values) {
    lanes_ = mad(values, values, lanes_);
    if (++run_ < kLongestRun) return;
    finished_ = total();
    lanes_ = Pack<Real>(0);
    run_ = 0;
  }

  FUSEDOPT_INLINE double total() const {
    const Pack<Real> lanes = lanes_;  // Indexing the member would keep it out of a register.
    double sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += lanes[lane];
    return finished_ + sum;
  }

 private:
  static constexpr int kLongestRun = 64;

  Pack<Real> lanes_{0};
  int run_ = 0;
  double finished_ = 0;
};

template <class Rule, class Variant>
void update(const Tile& tile) {
  for_each_elements<Variant>(tile,
                             [](const auto& at) FUSEDOPT_INLINE_LAMBDA { update_pass<Rule>(at); });
}

template <class Rule, class Variant>
Squares<double> measure(const Tile& tile) {
  SumOfSquares<typename Variant::Real> weight, direction;
  for_each_elements<Variant>(tile, [&](const auto& at) FUSEDOPT_INLINE_LAMBDA {
    const auto measured = measure_pass<Rule>(at);
    weight.add(measured.weights);
    direction.add(measured.direction);
  });
  return {weight.total(), direction.total()};
}

template <class Rule, class Real>
void settle(const Table& table, const Row& row, AnyCoefficients& coefficients,
            Squares<double> squares, float* trust_ratios) {
  Real& lr = coefficients.as<Real>().lr;
  lr = layer_rate<Rule>(table, row, lr, squares, trust_ratios);
}

template <class Rule, class Variant>
void apply(const Tile& tile) {
  for_each_elements<Variant>(tile,
                             [](const auto& at) FUSEDOPT_INLINE_LAMBDA { apply_pass<Rule>(at); });
}

template <class Real>
double grad_squares_in(const Tile& tile, Real inverse_scale) {
  const Array grad = grad_of(tile.row, tile.row.layout, tile.dims);
  SumOfSquares<Real> sum;
  for_each_window(tile, [&](auto window) FUSEDOPT_INLINE_LAMBDA {
    prefetch(window, grad);
    sum.add(unscaled(window, grad, inverse_scale));
  });
  return sum.total();
}

double grad_squares(const Tile& tile, double inverse_scale) {
  return tile.row.layout.needs_double() ? grad_squares_in(tile, inverse_scale)
                                        : grad_squares_in(tile, float(inverse_scale));
}

BatchKernels find(const char* rule_name, uint8_t variant_position) {
  BatchKernels found{};
  Rules::visit(rule_name, [&](auto rule) {
    using Rule = decltype(rule);
    Variants::visit(variant_position, [&](auto variant) {
      using Variant = VariantFor<Rule, decltype(variant)>;
      if constexpr (Rule::kLayerwise) {
        found = {nullptr, measure<Rule, Variant>, settle<Rule, typename Variant::Real>,
                 apply<Rule, Variant>};
      } else {
        found.update = update<Rule, Variant>;
      }
    });
  });
  return found;
}

}  // namespace

#define FUSEDOPT_PASTE(a, b) a##b
#define FUSEDOPT_KERNELS_OF(target) FUSEDOPT_PASTE(target, _kernels)

const Kernels FUSEDOPT_KERNELS_OF(FUSEDOPT_TARGET) = {find, grad_squares};

}  // namespace fusedopt::cpu
