// Stands in for the CUDA executor in a build made without nvcc. The loader never sends such a build
// a CUDA tensor.
#include <stdexcept>

#include "core/executor.h"

namespace fusedopt::cuda {

void probe(int) { throw std::runtime_error("this backend was built without CUDA"); }

std::unique_ptr<Executor> make_executor(const char*, Work, bool, int device, void*) {
  probe(device);
  return nullptr;
}

}  // namespace fusedopt::cuda
