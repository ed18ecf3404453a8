// What the binding asks of a processor. Kernels are built once and linked into bindings of either
// C++ ABI, so no std::string or std::list may cross this interface.
#pragma once

#include <cstddef>
#include <memory>

#include "core/plan.h"

namespace fusedopt {

// Runs one device's share of one step. Constructing it takes every resource that can run out and
// writes no tensor. The calls then come in the order in which they are declared.
class Executor {
 public:
  virtual ~Executor() = default;

  // Scratch memory on the device. The caller provides it, so that it comes from torch's allocator.
  virtual size_t workspace_bytes() const { return 0; }
  virtual void start(void* /*workspace*/) {}

  // Writes the squared norm of the unscaled gradients. Only for a step that clips.
  virtual void sum_grad_squares(Scalar grad_scale, double* total) = 0;

  // Advances the counts and applies the rule. For shards of larger tensors, a layer-wise rule
  // stops halfway with their sums in `shard_squares`, by Row::index...
  virtual void update(const Control& control, Squares<double>* shard_squares) = 0;

  // ...and goes on here, once the caller has added the other shards' sums to them.
  virtual void finish_shards() = 0;
};

namespace cpu {
std::unique_ptr<Executor> make_executor(const char* rule, Work work, int threads);
const char* instruction_set();
}  // namespace cpu

namespace cuda {
std::unique_ptr<Executor> make_executor(const char* rule, Work work, bool sharded, int device,
                                        void* stream);
// Throws std::runtime_error, with CUDA's description, if the kernels cannot run on `device`.
void probe(int device);
}  // namespace cuda

}  // namespace fusedopt
