// Streams random plans through a dock on the CPU, with a "kernel" that adds one to every byte.
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <random>

#include "core/chunks.h"

using namespace fusedopt;

#define CHECK(condition) ((condition) ? void() : (std::puts(#condition), std::exit(1)))

constexpr int64_t kTile = 4096;

void add_one(void* array, int64_t first, int64_t end, const char* bay, size_t bay_bytes) {
  char* const bytes = static_cast<char*>(array);
  CHECK(bytes + first >= bay && bytes + end <= bay + bay_bytes);
  CHECK(reinterpret_cast<uintptr_t>(array) % 16 == 0);
  for (int64_t i = first; i < end; ++i) ++bytes[i];
}

void run(const Plan& plan, const Chunks& chunks, const Chunk& chunk, const Bays& bays) {
  const char* const bay = bays.memory + chunk.bay * bays.bytes_each;
  const Batch& tiles = chunk.tiles;
  uint32_t r = tiles.first_row;
  for (uint32_t tile = tiles.first_tile; tile < tiles.first_tile + tiles.tile_count; ++tile) {
    while (plan.first_tiles[r + 1] <= tile) ++r;
    CHECK(r < tiles.first_row + tiles.row_count);
    const Row& row = chunks.rows[chunk.first_copy + r - tiles.first_row];
    CHECK(row.index == plan.work.rows[r].index);
    const int64_t first = (tile - plan.first_tiles[r]) * kTile;
    const int64_t end = std::min(first + kTile, row.length), size = size_of(row.layout.moments);
    for (const int i : {0, 1})
      add_one(row.moments[i], first * size, end * size, bay, bays.bytes_each);
    if (row.extra) add_one(row.extra, first * 2, end * 2, bay, bays.bytes_each);
    if (size == 1)
      add_one(row.moments[2], first / 16, (end + 127) / 128 * 8, bay, bays.bytes_each);
  }
}

int main() {
  std::mt19937 random;
  int plans = 0;
  for (; plans < 200; ++plans) {
    std::deque<std::vector<char>> arrays;
    const auto array = [&](int64_t bytes) { return arrays.emplace_back(bytes, 5).data(); };
    Work work;
    for (uint32_t index = 0; index < 12; ++index) {
      const int64_t lengths[] = {0, 1, 129, kTile, 3 * kTile + 1, int64_t(random() % 40000)};
      Row row{};
      row.index = index;
      row.length = lengths[random() % 6];
      row.layout.moments = random() % 2 ? DType::kInt8 : DType::kFloat32;
      row.layout.moment_count = 2;
      row.layout.extra = DType::kInt16;
      for (const int i : {0, 1}) row.moments[i] = array(row.length * size_of(row.layout.moments));
      if (row.layout.is_coded()) row.moments[2] = array((row.length + 127) / 128 * 8);
      if (random() % 2) row.extra = array(row.length * 2);
      work.rows.push_back(row);
    }
    const Plan plan(
        work, [](const Layout& layout) { return uint8_t(layout.is_coded()); }, kTile, 0);
    std::vector<char> dock(3 * 256 * (160 + random() % 400));
    Bays bays{dock.data(), 3, dock.size() / 3};
    const Chunks chunks(plan, kTile, bays);
    for (const Chunk& chunk : chunks.chunks) {
      for (const Transfer& piece : chunk.transfers)
        std::memcpy(piece.device, piece.host, piece.bytes);
      run(plan, chunks, chunk, bays);
      for (const Transfer& piece : chunk.transfers)
        std::memcpy(piece.host, piece.device, piece.bytes);
    }
    for (const auto& each : arrays) CHECK(each == std::vector<char>(each.size(), 6));
  }
  std::printf("%d plans\n", plans);
}
