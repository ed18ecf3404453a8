#include "cpu/kernels.h"

#include "cpu/simd/window.h"
#include "kernel/average.h"
#include "kernel/passes.h"
#include "kernel/rollback.h"
#include "kernel/rules.h"

namespace fusedopt::cpu {
namespace {

template <template <bool> class Span, class Visitor>
FUSEDOPT_INLINE void for_each(Run run, Visitor visit) {
  constexpr int kElements = Span<true>::kWindows * kLanes;
  auto [first, end] = run;
  for (; first + kElements <= end; first += kElements) visit(Span<true>{first, kElements});
  if (first < end) visit(Span<false>{first, int(end - first)});
}

// Calls visit(operands, span) along the tile.
template <class Rule, class Variant, class Visitor>
FUSEDOPT_INLINE void for_each_span(const Tile& tile, Visitor visit) {
  // Copies, which the compiler knows that no store can change, stay in registers.
  const auto c = coefficients_in<Rule, typename Variant::Real>(tile.coefficients);
  const Operands<Rule, Variant> row(tile.row, tile.dims, c);
  const auto visit_span = [&](auto span) FUSEDOPT_LAMBDA { visit(row, span); };
  if constexpr (Variant::kCoded) {
    for_each<Block>(tile.run, visit_span);
  } else {
    for_each<Window>(tile.run, visit_span);
  }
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
  for_each_span<Rule, Variant>(
      tile, [](const auto& row, auto span) FUSEDOPT_LAMBDA { elementwise_pass(row, span); });
}

template <class Rule, class Variant>
Squares<double> measure(const Tile& tile) {
  SumOfSquares<typename Variant::Real> weight, direction;
  for_each_span<Rule, Variant>(tile, [&](const auto& row, auto span) FUSEDOPT_LAMBDA {
    for (int i = 0; i < span.kWindows; ++i) {
      const auto measured = measure_pass(row, span[i]);
      weight.add(measured.weights);
      direction.add(measured.direction);
    }
  });
  return {weight.total(), direction.total()};
}

template <class Rule, class Real>
void settle(const Row& row, AnyCoefficients& room, Squares<double> squares, float* trust_ratios) {
  auto& c = coefficients_in<Rule, Real>(room);
  c.lr = layer_rate(c, row.index, squares, trust_ratios);
}

template <class Rule, class Variant>
void apply(const Tile& tile) {
  for_each_span<Rule, Variant>(
      tile, [](const auto& row, auto span) FUSEDOPT_LAMBDA { apply_pass(row, span); });
}

template <class Real>
double grad_squares_in(const Tile& tile, Real inverse_scale) {
  const Array grad = grad_of(tile.row, tile.row.layout, tile.dims);
  SumOfSquares<Real> sum;
  for_each<Window>(tile.run, [&](auto window) FUSEDOPT_LAMBDA {
    sum.add(unscaled(window, grad, inverse_scale));
  });
  return sum.total();
}

double grad_squares(const Tile& tile, double inverse_scale) {
  return tile.row.layout.needs_double() ? grad_squares_in(tile, inverse_scale)
                                        : grad_squares_in(tile, float(inverse_scale));
}

template <class Variant>
void average_in(const Tile& tile, float gain) {
  const Averager<Variant> averager(tile.row, tile.dims, gain);
  for_each<Window>(tile.run, [&](auto window) FUSEDOPT_LAMBDA { averager.pass(window); });
}

void average(const Tile& tile, const Table& table, uint32_t r) {
  const float gain = average_gain(table, r, /*is_skipped=*/false);
  if (gain == 0) return;
  tile.row.layout.needs_double() ? average_in<Any<double>>(tile, gain)
                                 : average_in<Any<float>>(tile, gain);
}

void undo(const Rollback& rollback, Run run) {
  const Undoer undoer(rollback);
  for_each<Window>(run, [&](auto window) FUSEDOPT_LAMBDA { undoer.pass(window); });
}

template <class Rule>
BatchKernels for_variant(uint8_t position) {
  BatchKernels found{};
  Rule::Variants::visit(position, [&](auto variant) {
    using Variant = decltype(variant);
    if constexpr (Rule::kLayerwise) {
      found = {nullptr, measure<Rule, Variant>, settle<Rule, typename Variant::Real>,
               apply<Rule, Variant>};
    } else {
      found.update = update<Rule, Variant>;
    }
  });
  return found;
}

RuleKernels for_rule(const char* name) {
  RuleKernels found{};
  Rules::visit(name, [&](auto rule) {
    using Rule = decltype(rule);
    found = {Rule::Variants::template find<Rule>, for_variant<Rule>, prepare_row<Rule>};
  });
  return found;
}

}  // namespace

#define FUSEDOPT_PASTE(a, b) a##b
#define FUSEDOPT_KERNELS_OF(target) FUSEDOPT_PASTE(target, _kernels)

const Kernels FUSEDOPT_KERNELS_OF(FUSEDOPT_TARGET) = {for_rule, grad_squares, average, undo};

}  // namespace fusedopt::cpu
