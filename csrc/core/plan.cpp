#include "core/plan.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace fusedopt {

// Leaves room for several blocks per tile in a CUDA grid.
constexpr int64_t kMostTiles = int64_t{1} << 28;

Plan::Plan(Work unsorted, FindVariant variant_of, int64_t tile_size, uint32_t resident_tiles)
    : work(std::move(unsorted)) {
  const auto is_resident = [&](const Row& row) {
    return resident_tiles > 0 && !row.layout.needs_double() &&
           row.length <= resident_tiles * tile_size;
  };
  const auto kernel_of = [&](const Row& row) {
    return std::pair(variant_of(row.layout), is_resident(row));
  };
  const auto alike = [&](const Row& a, const Row& b) {
    return (a.layout == b.layout && is_resident(a) == is_resident(b)) ||
           kernel_of(a) == kernel_of(b);
  };
  const auto precedes = [&](const Row& a, const Row& b) {
    return alike(a, b) ? a.index < b.index : kernel_of(a) < kernel_of(b);
  };
  std::vector<Row>& rows = work.rows;
  if (!std::is_sorted(rows.begin(), rows.end(), precedes)) {
    std::sort(rows.begin(), rows.end(), precedes);
  }

  first_tiles.reserve(rows.size() + 1);
  uint32_t tiles = 0;
  for (uint32_t r = 0; r < row_count(); ++r) {
    const Row& row = rows[r];
    const int64_t row_tiles = (row.length + tile_size - 1) / tile_size;
    if (row_tiles > kMostTiles - tiles) {
      throw std::length_error("too many elements for one update on one device");
    }
    if (r == 0 || !alike(rows[r - 1], row)) {
      const auto [variant, resident] = kernel_of(row);
      batches.push_back({r, 0, tiles, 0, 0, variant, row.layout.needs_double(), resident, false});
    }
    Batch& batch = batches.back();
    batch.averages = batch.averages || row.average;
    batch.row_count += 1;
    batch.tile_count += static_cast<uint32_t>(row_tiles);
    batch.most_tiles = std::max(batch.most_tiles, static_cast<uint32_t>(row_tiles));
    first_tiles.push_back(tiles);
    tiles += static_cast<uint32_t>(row_tiles);
  }
  first_tiles.push_back(tiles);
}

}  // namespace fusedopt
