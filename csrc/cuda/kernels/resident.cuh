// A layer-wise rule in one launch, for tensors whose update direction fits in the shared memory of
// the whole GPU. The moments are then read once instead of twice: at most 32 bytes per float32,
// against 40 for two passes.
//
// G blocks stay resident and take tiles in turn. Each keeps the directions of its last K tiles in a
// ring. To free a slot it moves that tile's weights, which needs the row's trust ratio; the block
// that delivers a row's last sums computes it. There is no grid-wide barrier: rows of any mix of
// sizes stream through, and a block waits only if it gets a full ring ahead of the slowest one.
//
// It cannot deadlock. Before tile t, a block waits for the row of tile t - K * G. No row has more
// than K * G tiles, so that row ends before t, and the lowest tile not yet measured is never held
// up.
#pragma once

#include <algorithm>
#include <cstdlib>

#include "cuda/kernels/two_pass.cuh"

namespace fusedopt::cuda {

constexpr int kSlotBytes = kTileSize * sizeof(float);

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

// The flag and the value are one word, so no fence is needed between them.
FUSEDOPT_INLINE void publish_rate(volatile Rendezvous& rendezvous, float rate) {
  rendezvous.rate = 1ull << 32 | __float_as_uint(rate);
}

FUSEDOPT_INLINE float await_rate(const volatile Rendezvous& rendezvous) {
  unsigned long long word;
  while ((word = rendezvous.rate) == 0) {
#if __CUDA_ARCH__ >= 700
    __nanosleep(200);
#endif
  }
  return __uint_as_float(uint32_t(word));
}

// Run by a block's first warp, while the others go on to the next tile.
template <class Rule>
FUSEDOPT_INLINE void deliver(const Workspace& workspace, const Batch& batch, uint32_t r,
                             uint32_t tile, Squares<float> sums, float* trust_ratios) {
  auto* const partials = static_cast<Squares<float>*>(workspace.partial_sums);
  const uint32_t first = workspace.table.first_tiles[r];
  const uint32_t tiles = workspace.table.first_tiles[r + 1] - first;
  bool is_last = false;
  if (threadIdx.x == 0) {
    partials[tile] = sums;
    __threadfence();
    is_last = atomicAdd(&workspace.rendezvous[r].arrived, 1) == tiles - 1;
  }
  if (!__any_sync(kAllLanes, is_last)) return;

  __threadfence();
  __syncwarp();
  const Squares<double> total =
      warp_sum(gather_squares(partials + (first - batch.first_tile), tiles, kWarpSize));
  if (threadIdx.x == 0) {
    publish_rate(workspace.rendezvous[r],
                 layer_rate<Rule>(workspace.table, workspace.table.rows[r],
                                  workspace.coefficients[r].in_float.lr, total, trust_ratios));
  }
  __syncwarp();  // Or the other lanes could spin on a rate that this one has yet to publish.
}

template <class Rule, class Variant>
__global__ void __launch_bounds__(kTileThreads, min_blocks<Variant>(kTileThreads))
    resident_kernel(Workspace workspace, Batch batch, int slots, float* trust_ratios) {
  extern __shared__ float4 ring_memory[];
  // Alternate tiles use alternate halves, which leaves one barrier per tile.
  __shared__ Squares<float> per_warp[2][kTileThreads / kWarpSize];
  if (*workspace.skip) return;
  const Ring ring(ring_memory);
  const uint32_t lag = slots * gridDim.x;

  int slot = 0, half = 0;
  for (uint32_t tile = blockIdx.x; tile < batch.tile_count + lag; tile += gridDim.x) {
    if (tile >= lag) {
      const Place place = locate(workspace.table, batch, tile - lag);
      visit_elements<Variant, kTileThreads, kSummingRun>(workspace, place, [&](const auto& at) {
        const Pack<float> weights = at.weights();
        const float rate = await_rate(workspace.rendezvous[place.row]);
        at.set_weights(descend(weights, rate, ring.get(slot)));
      });
    }
    if (tile < batch.tile_count) {
      const Place place = locate(workspace.table, batch, tile);
      Squares<float> sums;
      visit_elements<Variant, kTileThreads, kSummingRun>(workspace, place, [&](const auto& at) {
        const Measured<float> measured = measure_pass<Rule>(at);
        ring.put(slot, measured.direction);
        sums = squares_of(measured);
      });
      sums = block_sum(sums, per_warp[half ^= 1]);
      if (in_first_warp()) deliver<Rule>(workspace, batch, place.row, tile, sums, trust_ratios);
    }
    if (++slot == slots) slot = 0;
  }
}

inline int xenv(const char* n, int d) {
  const char* v = getenv(n);
  return v ? atoi(v) : d;
}

// The largest ring on one multiprocessor, over all its blocks.
inline int ring_slots_per_multiprocessor(const DeviceLimits& device) {
  constexpr int kMostBlocks = 2, kStaticBytes = 512;
  const int per_block = device.shared_bytes_per_multiprocessor / kMostBlocks -
                        device.reserved_bytes_per_block - kStaticBytes;
  const int per_lone_block = device.shared_bytes_per_block - kStaticBytes;
  const int slots = std::min(
      {per_block / kSlotBytes, per_lone_block / kSlotBytes / kMostBlocks, xenv("X_SLOTS", 6)});
  return device.cooperative ? slots * kMostBlocks : 0;
}

// The most tiles that a row of a resident batch may have.
inline uint32_t resident_capacity(const DeviceLimits& device) {
  return ring_slots_per_multiprocessor(device) * device.multiprocessors;
}

// Returns false, having done nothing, if the blocks cannot all be resident.
template <class Rule, class Variant>
bool launch_resident(const Launcher& launch, const DeviceLimits& device, const Workspace& workspace,
                     const Batch& batch, float* trust_ratios) {
  if (batch.tile_count == 0) return true;
  // Slots beyond those that the largest row needs let blocks drift apart without waiting.
  const int kSpareSlots = xenv("X_SPARE", 1);
  constexpr int kBlocksPerMultiprocessor = min_blocks<Variant>(kTileThreads);
  const int most_slots = ring_slots_per_multiprocessor(device) / kBlocksPerMultiprocessor;
  const uint32_t blocks =
      std::min<uint32_t>(batch.tile_count, kBlocksPerMultiprocessor * device.multiprocessors);
  const int slots = std::min<int>(blocks_for(batch.most_tiles, blocks) + kSpareSlots, most_slots);
  const auto kernel = resident_kernel<Rule, Variant>;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             most_slots * kSlotBytes));
  return launch.cooperative(kernel, blocks, kTileThreads, size_t(slots) * kSlotBytes, workspace,
                            batch, slots, trust_ratios);
}

}  // namespace fusedopt::cuda
