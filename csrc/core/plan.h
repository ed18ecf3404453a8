// Cuts one device's share of an update into tiles of equal size and groups them by kernel.
#pragma once

#include <cstdint>
#include <vector>

#include "core/table.h"

namespace fusedopt {

// One device's share of an update, as the binding collects it.
struct Work {
  std::vector<Row> rows;
  std::vector<Group> groups;
  std::vector<Dim> dims{Dim{}};  // Offset 0 is taken: it means "not strided".
};

// Adjacent rows that one kernel serves.
struct Batch {
  uint32_t first_row, row_count;
  uint32_t first_tile, tile_count;
  uint32_t most_tiles;  // In any one row.
  uint8_t variant;      // A position in the rule's Variants.
  bool is_double;
  bool resident;  // Float32 arithmetic, and no row has more than `resident_tiles`.
  bool averages;  // Some row has an average of its weights.
};

struct Plan {
  using FindVariant = uint8_t (*)(const Layout&);

  // Sorts the rows into batches, each in parameter order. A tile never spans two rows.
  Plan(Work unsorted, FindVariant variant_of, int64_t tile_size, uint32_t resident_tiles);

  uint32_t row_count() const { return static_cast<uint32_t>(work.rows.size()); }
  uint32_t tile_count() const { return first_tiles.back(); }
  Table table() const {
    return {work.rows.data(), first_tiles.data(), work.groups.data(), work.dims.data()};
  }

  Work work;
  std::vector<uint32_t> first_tiles;
  std::vector<Batch> batches;
};

}  // namespace fusedopt
