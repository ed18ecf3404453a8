// Runs an update on the CPU. Sums are taken per tile and added in tile order, so results do not
// depend on the number of threads.
#include "core/executor.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace fusedopt::cpu {
namespace {

class CpuExecutor final : public Executor {
 public:
  CpuExecutor(const char* rule, Work work, int threads)
      : rule_(best_kernels().for_rule(rule)),
        plan_(std::move(work), rule_.variant_of, kTileSize, 0),
        table_(plan_.table()),
        coefficients_(plan_.row_count()),
        is_skipped_(plan_.row_count()),
        tile_squares_(plan_.tile_count()) {
    for (const Batch& batch : plan_.batches) {
      kernels_.insert(kernels_.end(), batch.row_count, rule_.for_variant(batch.variant));
    }
    int64_t elements = 0;
    for (const Row& row : plan_.work.rows) elements += row.length;
    threads_ = threads_for(elements, threads);
  }

  void sum_grad_squares(Scalar grad_scale, double* total, double* spoilt) override {
    const double inverse_scale = 1 / grad_scale.read();
    const auto kernel = best_kernels().grad_squares;
    for_each_tile([&](uint32_t, uint32_t t, const Tile& tile) {
      tile_squares_[t].direction = kernel(tile, inverse_scale);
    });
    *total = sum_tiles(0, plan_.tile_count()).direction;
    for (uint32_t r = 0; spoilt && r < plan_.row_count(); ++r) {
      if (!std::isfinite(sum_row(r).direction)) spoilt[table_.rows[r].index] = 1;
    }
  }

  void update(const Control& control, Squares<double>* shard_squares) override {
    for (uint32_t r = 0; r < plan_.row_count(); ++r) {
      is_skipped_[r] = rule_.prepare_row(table_, r, control, coefficients_[r]);
    }
    if (control.only_counts) return;
    if (kernels_[0].update) return write_weights(&BatchKernels::update);

    for_each_tile([&](uint32_t r, uint32_t t, const Tile& tile) {
      tile_squares_[t] = kernels_[r].measure(tile);
    });
    trust_ratios_ = control.trust_ratios;
    shard_squares_ = shard_squares;
    if (!shard_squares) return apply();
    for (uint32_t r = 0; r < plan_.row_count(); ++r) {
      shard_squares[table_.rows[r].index] = sum_row(r);
    }
  }

  void finish_shards() override {
    if (shard_squares_) apply();
  }

 private:
  void apply() {
    for (uint32_t r = 0; r < plan_.row_count(); ++r) {
      if (is_skipped_[r]) continue;
      const Row& row = table_.rows[r];
      const Squares<double> squares = shard_squares_ ? shard_squares_[row.index] : sum_row(r);
      kernels_[r].settle(row, coefficients_[r], squares, trust_ratios_);
    }
    write_weights(&BatchKernels::apply);
  }

  // A tile's average follows at once, while its weights are in the cache.
  void write_weights(Pass BatchKernels::* pass) {
    for_each_tile([&](uint32_t r, uint32_t, const Tile& tile) {
      (kernels_[r].*pass)(tile);
      if (tile.row.average) best_kernels().average(tile, table_, r);
    });
  }

  Squares<double> sum_row(uint32_t r) const {
    return sum_tiles(plan_.first_tiles[r], plan_.first_tiles[r + 1]);
  }

  Squares<double> sum_tiles(uint32_t begin, uint32_t end) const {
    Squares<double> sum{};
    for (uint32_t t = begin; t < end; ++t) {
      sum.weight += tile_squares_[t].weight;
      sum.direction += tile_squares_[t].direction;
    }
    return sum;
  }

  // Calls visit(row number, tile number, tile) for each tile that is not skipped, in parallel.
  template <class Visitor>
  void for_each_tile(const Visitor& visit) {
    const std::vector<uint32_t>& firsts = plan_.first_tiles;
    parallel_for(plan_.tile_count(), threads_, [&](uint32_t begin, uint32_t end) {
      auto r = uint32_t(std::upper_bound(firsts.begin(), firsts.end(), begin) - firsts.begin() - 1);
      for (uint32_t t = begin; t < end; ++t) {
        while (firsts[r + 1] <= t) ++r;
        if (is_skipped_[r]) continue;
        const Row& row = table_.rows[r];
        const int64_t first = (t - firsts[r]) * kTileSize;
        const int64_t last = std::min(first + kTileSize, row.length);
        visit(r, t, Tile{row, table_.dims, coefficients_[r], {first, last}});
      }
    });
  }

  const RuleKernels rule_;
  const Plan plan_;
  const Table table_;
  std::vector<AnyCoefficients> coefficients_;
  std::vector<bool> is_skipped_;
  std::vector<BatchKernels> kernels_;  // Per row.
  std::vector<Squares<double>> tile_squares_;
  int threads_;
  float* trust_ratios_ = nullptr;
  const Squares<double>* shard_squares_ = nullptr;
};

}  // namespace

std::unique_ptr<Executor> make_executor(const char* rule, Work work, int threads) {
  return std::make_unique<CpuExecutor>(rule, std::move(work), threads);
}

}  // namespace fusedopt::cpu
