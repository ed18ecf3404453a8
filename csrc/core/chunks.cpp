#include "core/chunks.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace fusedopt {
namespace {

// Calls visit(pointer, bytes for a block of elements, kind) for each array of the state.
template <class Visitor>
void for_each_array(Row& row, Visitor visit) {
  const Layout& layout = row.layout;
  if (row.extra) visit(row.extra, kBlockElements * size_of(layout.extra), kWeightArrays);
  if (row.average) visit(row.average, kBlockElements * sizeof(float), kWeightArrays);
  for (int i = 0; i < layout.moment_count; ++i) {
    visit(row.moments[i], kBlockElements * size_of(layout.moments), kMomentArrays);
  }
  if (layout.is_coded()) visit(row.moments[kHeaderArray], size_of(DType::kInt64), kMomentArrays);
}

size_t bytes_of(int64_t elements, int64_t per_block) {
  const bool per_element = per_block >= kBlockElements;
  return per_element ? elements * (per_block / kBlockElements)
                     : (elements + kBlockElements - 1) / kBlockElements * per_block;
}

size_t aligned(size_t bytes) {
  return (bytes + Bays::kAlignment - 1) / Bays::kAlignment * Bays::kAlignment;
}

size_t tile_bytes(Row row, int64_t tile_size) {
  size_t total = 0;
  for_each_array(row, [&](void*, int64_t per_block, Arrays) {
    total += aligned(bytes_of(tile_size, per_block));
  });
  return std::max<size_t>(total, 1);  // It is divided by, and plain SGD has no array.
}

// Puts the row's elements from `first` to `end` at `target`, and returns the room that they take.
size_t redirect(Row& row, int64_t first, int64_t end, char* target, std::vector<Transfer>& out) {
  size_t used = 0;
  for_each_array(row, [&](void*& array, int64_t per_block, Arrays kind) {
    const size_t skipped = bytes_of(first, per_block), bytes = bytes_of(end - first, per_block);
    if (bytes) out.push_back({static_cast<char*>(array) + skipped, target + used, bytes, kind});
    array = reinterpret_cast<void*>(reinterpret_cast<uintptr_t>(target + used) - skipped);
    used += aligned(bytes);
  });
  return used;
}

}  // namespace

Chunks::Chunks(const Plan& plan, int64_t tile_size, Bays& bays) {
  for (size_t b = 0; b < plan.batches.size(); ++b) {
    const Batch& batch = plan.batches[b];
    size_t room = 0;
    bool is_open = false;
    for (uint32_t r = batch.first_row; r < batch.first_row + batch.row_count; ++r) {
      const Row& row = plan.work.rows[r];
      const size_t per_tile = tile_bytes(row, tile_size);
      if (per_tile > bays.bytes_each) throw std::length_error("the dock is too small");
      uint32_t tile = plan.first_tiles[r];
      do {
        if (!is_open || room < per_tile) {
          Batch tiles = batch;
          tiles.first_row = r, tiles.first_tile = tile, tiles.row_count = tiles.tile_count = 0;
          const size_t bay = std::exchange(bays.next, (bays.next + 1) % bays.count);
          chunks.push_back({b, tiles, bay, rows.size(), {}});
          room = bays.bytes_each, is_open = true;
        }
        Chunk& chunk = chunks.back();
        const auto taken =
            uint32_t(std::min<size_t>(plan.first_tiles[r + 1] - tile, room / per_tile));
        const int64_t first = (tile - plan.first_tiles[r]) * tile_size;
        const int64_t end = std::min(first + taken * tile_size, row.length);
        char* const target = bays.memory + (chunk.bay + 1) * bays.bytes_each - room;
        room -= redirect(rows.emplace_back(row), first, end, target, chunk.transfers);
        chunk.tiles.row_count += 1;
        chunk.tiles.tile_count += taken;
        tile += taken;
      } while (tile < plan.first_tiles[r + 1]);
    }
  }
}

}  // namespace fusedopt
