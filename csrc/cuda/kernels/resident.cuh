// A layer-wise rule in one launch, for tensors whose update direction fits in the shared memory of
// the whole GPU. The moments are then read once instead of twice: at most 32 bytes per float32,
// against 40 for two passes. It is built only for Fixed variants whose moments are floats.
//
// G worker blocks stay resident and take tiles in turn. Each posts a tile's sums and keeps its
// direction in a ring of K slots. To free a slot it moves that tile's weights, for which it needs
// the row's step size. One more block, the reducer, adds up each row's sums and posts that.
//
// Every message is a single word that is zero until it is posted, so there is no fence, no atomic
// and no grid-wide barrier. Rows of any mix of sizes stream through, and a worker waits only if it
// gets a full ring ahead of the slowest.
//
// It cannot deadlock. Before tile t, a worker waits for the row of tile t - K * G. No row has more
// than K * G tiles, so that row ends before t, and the lowest tile not yet posted is never held up.
#pragma once

#include <algorithm>

#include "cuda/kernels/two_pass.cuh"

namespace fusedopt::cuda {

constexpr int kSlotBytes = kTileSize * sizeof(float);
constexpr int kWarpsPerTile = kTileThreads / kWarpSize;
// Loads in flight live in L1, which gets what shared memory leaves. More slots would starve them.
constexpr int kMostSlotsPerMultiprocessor = 12;
// Finding a tile's row is a chain of trips to L2, so one warp each finds this many at a time.
constexpr int kLookAhead = 8;

// Two floats in one word. The first must not be negative: its sign bit says "posted".
struct Message {
  unsigned long long word;

  FUSEDOPT_INLINE static void post(Mailbox& box, float first, float second) {
    const unsigned long long upper = __float_as_uint(second);
    const_cast<volatile Mailbox&>(box) = upper << 32 | __float_as_uint(first) | 0x80000000;
  }
  FUSEDOPT_INLINE static Message peek(const volatile Mailbox& box) { return {box}; }

  FUSEDOPT_INLINE bool is_posted() const { return word != 0; }
  FUSEDOPT_INLINE float first() const { return fabsf(__uint_as_float(uint32_t(word))); }
  FUSEDOPT_INLINE float second() const { return __uint_as_float(uint32_t(word >> 32)); }
};

FUSEDOPT_INLINE void back_off() {
#if __CUDA_ARCH__ >= 700
  __nanosleep(100);
#endif
}

// A thread reads only what it wrote itself, so the ring needs no barrier.
class Ring {
 public:
  FUSEDOPT_INLINE explicit Ring(float4* shared) : mine_(shared + threadIdx.x) {}

  FUSEDOPT_INLINE void put(int slot, Pack<float> pack) const {
    at(slot, 0) = {pack[0], pack[1], pack[2], pack[3]};
    at(slot, 1) = {pack[4], pack[5], pack[6], pack[7]};
  }

  FUSEDOPT_INLINE Pack<float> get(int slot) const {
    const float4 halves[] = {at(slot, 0), at(slot, 1)};
    Pack<float> pack;
    static_assert(sizeof(pack) == sizeof(halves));
    memcpy(&pack, halves, sizeof(pack));
    return pack;
  }

 private:
  FUSEDOPT_INLINE float4& at(int slot, int half) const {
    return mine_[(2 * slot + half) * kTileThreads];
  }

  float4* mine_;
};

// All that a worker needs to know of a tile, kept in shared memory.
template <class Rule>
struct TileNotes {
  Row row;
  Coefficients<Rule, float> c;
  Place place;
};

template <class Rule, class Variant>
FUSEDOPT_INLINE void work(const Workspace& workspace, const Batch& batch, uint32_t workers,
                          uint32_t slots) {
  constexpr int kNotes =
      kLookAhead + kMostSlotsPerMultiprocessor / min_blocks<Variant>(kTileThreads);
  extern __shared__ float4 ring_memory[];
  __shared__ TileNotes<Rule> notes[kNotes];
  __shared__ Squares<float> per_warp[2][kWarpsPerTile];  // Two, for one barrier per tile.
  const Ring ring(ring_memory);
  const uint32_t turns = (batch.tile_count - blockIdx.x + workers - 1) / workers;
  const auto tile_of = [&](uint32_t turn) { return blockIdx.x + turn * workers; };
  const auto visit = [&](const TileNotes<Rule>& tile, auto visitor) {
    visit_window<Variant, TileShape<Variant>>(tile.row, workspace.table.dims, tile.c,
                                              tile.place.first, visitor);
  };

  for (uint32_t turn = 0, slot = 0; turn < turns + slots; ++turn) {
    if (turn % kLookAhead == 0 && turn < turns) {
      const uint32_t ahead = turn + threadIdx.x / kWarpSize;
      if (ahead < min(turn + kLookAhead, turns)) {
        const Place place = locate(workspace.table, batch, tile_of(ahead));
        if (threadIdx.x % kWarpSize == 0) {
          notes[ahead % kNotes] = {workspace.table.rows[place.row],
                                   coefficients_in<Rule, float>(workspace.coefficients[place.row]),
                                   place};
        }
      }
      __syncthreads();
    }
    if (turn >= slots) {
      const TileNotes<Rule>& oldest = notes[(turn - slots) % kNotes];
      visit(oldest, [&](const auto& row, auto window) {
        const Mailbox& box = workspace.row_mailboxes[oldest.place.row];
        Message rate = Message::peek(box);
        const WeightsAt weights(row, window);
        for (; !rate.is_posted(); rate = Message::peek(box)) back_off();
        weights.store(descend(weights.value(), rate.second(), ring.get(slot)));
      });
    }
    if (turn < turns) {
      Squares<float> sums;
      visit(notes[turn % kNotes], [&](const auto& row, auto window) {
        const Measured<float> measured = measure_pass(row, window);
        ring.put(slot, measured.direction);
        sums = squares_of(measured);
      });
      sums = block_sum(sums, per_warp[turn % 2]);
      Mailbox& box = workspace.tile_sums<Mailbox>(batch)[tile_of(turn)];
      if (threadIdx.x == 0) Message::post(box, sums.weight, sums.direction);
    }
    if (++slot == slots) slot = 0;
  }
}

// A warp adds up one row's sums as they arrive, in an order that does not depend on when they do.
FUSEDOPT_INLINE Squares<double> await_sums(const Mailbox* boxes, uint32_t count) {
  constexpr int kInFlight = 8;
  Squares<double> total{};
  for (uint32_t first = threadIdx.x % kWarpSize; first < count; first += kInFlight * kWarpSize) {
    Message sums[kInFlight];
    for (;; back_off()) {
      bool all_posted = true;
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        sums[i] = Message::peek(boxes[min(first + i * kWarpSize, count - 1)]);
        all_posted &= sums[i].is_posted();
      }
      if (all_posted) break;
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (first + i * kWarpSize < count)
        total = total + Squares<double>{sums[i].first(), sums[i].second()};
    }
  }
  return warp_sum(total);
}

template <class Rule>
FUSEDOPT_INLINE void reduce(const Workspace& workspace, const Batch& batch, float* trust_ratios) {
  const Table& table = workspace.table;
  const uint32_t end = batch.first_row + batch.row_count;
  for (uint32_t r = batch.first_row + threadIdx.x / kWarpSize; r < end; r += kWarpsPerTile) {
    // Read before the wait, since workers wait for what comes after it.
    const uint32_t index = table.rows[r].index;
    const auto c = coefficients_in<Rule, float>(workspace.coefficients[r]);
    const uint32_t first = table.first_tiles[r], tiles = table.first_tiles[r + 1] - first;
    const Squares<double> sums =
        await_sums(workspace.tile_sums<Mailbox>(batch) + (first - batch.first_tile), tiles);
    if (threadIdx.x % kWarpSize == 0) {
      const float rate = layer_rate(c, index, sums, trust_ratios);
      Message::post(workspace.row_mailboxes[r], 0, rate);
    }
    __syncwarp();  // Before Volta, the other lanes could spin on the next row and starve this one.
  }
}

template <class Rule, class Variant>
__global__ void __launch_bounds__(kTileThreads, min_blocks<Variant>(kTileThreads))
    resident_kernel(Workspace workspace, Batch batch, uint32_t slots, float* trust_ratios) {
  const uint32_t workers = gridDim.x - 1;
  if (blockIdx.x < workers) {
    work<Rule, Variant>(workspace, batch, workers, slots);
  } else {
    reduce<Rule>(workspace, batch, trust_ratios);
  }
}

// The same whether a variant runs one block or two on a multiprocessor, so that which tensors are
// resident depends on their size alone.
template <class Rule>
uint32_t slots_per_multiprocessor(const DeviceLimits& device) {
  constexpr int kStaticBytes =
      (kLookAhead + kMostSlotsPerMultiprocessor) * sizeof(TileNotes<Rule>) + 512;
  const int of_two_blocks = (device.shared_bytes_per_multiprocessor / 2 -
                             device.reserved_bytes_per_block - kStaticBytes) /
                            kSlotBytes * 2;
  const int of_one_block = (device.shared_bytes_per_block - kStaticBytes) / kSlotBytes / 2 * 2;
  return std::min({of_two_blocks, of_one_block, kMostSlotsPerMultiprocessor});
}

// The most tiles that a row of a resident batch may have. The reducer may take a multiprocessor.
template <class Rule>
uint32_t resident_capacity(const DeviceLimits& device) {
  return device.cooperative ? slots_per_multiprocessor<Rule>(device) * (device.multiprocessors - 1)
                            : 0;
}

// Returns false, having done nothing, if the blocks cannot all be resident.
template <class Rule, class Variant>
bool launch_resident(const Launcher& launch, const DeviceLimits& device, const Workspace& workspace,
                     const Batch& batch, float* trust_ratios) {
  if (batch.tile_count == 0) return true;
  // Slots beyond those that the largest row needs let the workers drift apart without waiting.
  constexpr uint32_t kSpareSlots = 2;
  constexpr uint32_t kBlocks = min_blocks<Variant>(kTileThreads);
  const uint32_t most_slots = slots_per_multiprocessor<Rule>(device) / kBlocks;
  const uint32_t workers = std::min(batch.tile_count, kBlocks * device.multiprocessors - 1);
  const uint32_t slots = std::min(blocks_for(batch.most_tiles, workers) + kSpareSlots, most_slots);
  const auto kernel = resident_kernel<Rule, Variant>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most_slots * kSlotBytes));
  return launch.cooperative(kernel, workers + 1, kTileThreads, slots * kSlotBytes, workspace, batch,
                            slots, trust_ratios);
}

}  // namespace fusedopt::cuda
