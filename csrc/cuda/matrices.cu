// The unit with the kernels that run between Muon's matrix products.
#include "core/matrices.h"
#include "cuda/kernels/normalize.cuh"
#include "cuda/kernels/reflect.cuh"
#include "cuda/launch.cuh"

namespace fusedopt::cuda {

void normalize(const Matrices& target, const float* source, const float* norms, float least_norm,
               float new_norm) {
  const DeviceGuard guard(target.device);
  const Launcher launch{static_cast<cudaStream_t>(target.stream), false};
  const int64_t quads = target.rows * target.columns / 4;
  const auto blocks_each = uint32_t((quads + kQuadsPerBlock - 1) / kQuadsPerBlock);
  launch(normalize_kernel, target.count * blocks_each, kNormalizeThreads,
         reinterpret_cast<const float4*>(source), norms, static_cast<HalfQuad*>(target.data), quads,
         blocks_each, least_norm, new_norm);
}

void reflect(const Matrices& squares, int band, void* copy) {
  const DeviceGuard guard(squares.device);
  const Launcher launch{static_cast<cudaStream_t>(squares.stream), false};
  const uint32_t across = blocks_for(uint32_t(squares.rows), kPatchSide);
  launch(reflect_kernel, squares.count * across * across, kReflectThreads,
         static_cast<uint16_t*>(squares.data), static_cast<uint16_t*>(copy), int(squares.rows),
         band, across);
}

}  // namespace fusedopt::cuda
