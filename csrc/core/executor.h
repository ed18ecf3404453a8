// What the binding asks of a processor. Kernels are built once and linked into bindings of either
// C++ ABI, so no std::string or std::list may cross this interface.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

#include "core/plan.h"

namespace fusedopt {

// Runs one device's share of one update. Constructing it takes every resource that can run out and
// writes no tensor. The calls then come in the order in which they are declared.
class Executor {
 public:
  virtual ~Executor() = default;

  // Scratch memory on the device. The caller provides it, so that it comes from torch's allocator.
  virtual size_t workspace_bytes() const { return 0; }
  virtual void start(void* /*workspace*/) {}

  // Writes the squared norm of the unscaled gradients. Only for an update that clips. If `spoilt`
  // is given, each row whose own is not finite sets its element there to 1, by Row::index.
  virtual void sum_grad_squares(Scalar grad_scale, double* total, double* spoilt) = 0;

  // Advances the counts and applies the rule. For shards of larger tensors, a layer-wise rule
  // stops halfway with their sums in `shard_squares`, by Row::index...
  virtual void update(const Control& control, Squares<double>* shard_squares) = 0;

  // ...and goes on here, once the caller has added the other shards' sums to them.
  virtual void finish_shards() = 0;
};

// What a rule in kernel/rules declares.
struct RuleFacts {
  const char* name;
  const char* numbers;  // Their names, in order and with commas between.
  int moments, most_moments;
  bool layerwise;
};

std::vector<RuleFacts> describe_rules();

namespace cpu {
std::unique_ptr<Executor> make_executor(const char* rule, Work work, int threads);
const char* instruction_set();
const char* best_instruction_set();  // Whatever FUSEDOPT_CPU_ISA says.
}  // namespace cpu

namespace cuda {

// Streams state that lives on the host through a dock of the GPU's memory. Drain it between two
// updates of the same state: nothing else makes the second read what the first wrote back.
class HostLink {
 public:
  virtual ~HostLink() = default;
  virtual void drain() = 0;  // Waits until all of it is back.
};

std::unique_ptr<HostLink> make_host_link(int device, void* dock, size_t bytes);

// Pins host memory where it is. It must be unpinned before it is freed.
void pin(int device, void* memory, size_t bytes);
void unpin(int device, void* memory);
void* address_on(int device, void* pinned);  // By which that GPU's kernels reach it.

// Where and how kernels are launched.
struct Queue {
  int device;
  void* stream;
  // Whether a kernel may wait until it has the whole GPU, which is unsafe beside collectives.
  bool exclusive;
  HostLink* link;  // If the state is on the host.
};

std::unique_ptr<Executor> make_executor(const char* rule, Work work, const Queue& queue);

// Throws std::runtime_error, with CUDA's description, if the kernels cannot run on `device`.
void probe(int device);

// Zeroed host memory that kernels can write. It is never freed, so that no kernel outlives it.
Skips* lasting_skips(int device);

// A flag that stays nonzero for as long as the graph that `stream` is capturing can be replayed.
const volatile uint32_t* watch_graph(int device, void* stream);

}  // namespace cuda

}  // namespace fusedopt
