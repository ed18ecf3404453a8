#include "core/rollback.h"

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/thread_pool.h"

namespace fusedopt::cpu {

void roll_back(const Rollback& rollback, int threads) {
  const auto kernel = best_kernels().roll_back;
  const auto tiles = uint32_t((rollback.length + kTileSize - 1) / kTileSize);
  parallel_for(tiles, threads_for(rollback.length, threads), [&](uint32_t begin, uint32_t end) {
    kernel(rollback, {begin * kTileSize, std::min(end * kTileSize, rollback.length)});
  });
}

}  // namespace fusedopt::cpu
