// Streams state through a conveyor whose streams run in random orders. Each pass adds 1 to every
// element, so a copy that comes too early or too late shows in the sums.
#include <algorithm>
#include <cstdio>

#include "cuda/conveyor.h"
#include "cuda/device.h"

namespace fusedopt::cuda {
void check(cudaError_t) {}
DeviceGuard::DeviceGuard(int) {}
DeviceGuard::~DeviceGuard() {}
}  // namespace fusedopt::cuda

using namespace fusedopt;

constexpr int64_t kTile = 4096;

void add_one(const Plan& plan, const Chunks& chunks, const Chunk& chunk) {
  for (uint32_t i = 0; i < chunk.tiles.row_count; ++i) {
    const Row& row = chunks.rows[chunk.first_copy + i];
    const int64_t start =
        int64_t{chunk.tiles.first_tile} - plan.first_tiles[chunk.tiles.first_row + i];
    const int64_t end = std::min(row.length, (start + chunk.tiles.tile_count) * kTile);
    for (int64_t at = std::max<int64_t>(start, 0) * kTile; at < end; ++at) {
      static_cast<float*>(row.moments[0])[at] += 1;
    }
  }
}

bool every_pass_counts(size_t dock_bytes) {
  std::vector<std::vector<float>> state;
  Work work;
  for (const int64_t length : {5, 0, 70'000, 4097, 20'000 + int(scheduler() % 90'000)}) {
    Row& row = work.rows.emplace_back();
    row.moments[0] = state.emplace_back(length).data();
    row.length = length, row.layout.moment_count = 1, row.index = uint32_t(state.size());
  }
  const Plan plan(work, [](const Layout&) { return uint8_t{0}; }, kTile, 0);
  std::vector<char> dock(dock_bytes);
  all_streams.clear();
  cudaStream_t stream;
  cudaStreamCreateWithFlags(&stream, 0);
  cuda::Conveyor conveyor(0, dock.data(), dock.size());

  for (int update = 1; update <= 3; ++update) {
    const Chunks chunks(plan, kTile, conveyor.bays());
    for (int pass = 0; pass < 2; ++pass) {  // As a layer-wise rule makes them.
      if (pass) conveyor.fence();
      for (const Chunk& chunk : chunks.chunks) {
        conveyor.bring(chunk, stream);
        enqueue(stream, [&] { add_one(plan, chunks, chunk); });
        conveyor.take_back(chunk, kAllArrays, stream);
      }
    }
    conveyor.drain();
    for (const auto& array : state) {
      if (size_t(std::count(array.begin(), array.end(), 2.0f * update)) != array.size())
        return false;
    }
  }
  return true;
}

int main() {
  int passed = 0;
  for (int run = 0; run < 60; ++run) passed += every_pass_counts((128 << 10) << run % 5);
  std::printf("%d runs\n", passed);
}
