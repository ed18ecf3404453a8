// Stands in for the CUDA executor in a build made without nvcc. The loader never sends such a build
// a CUDA tensor.
#include <stdexcept>

#include "core/executor.h"

namespace fusedopt::cuda {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("this backend was built without CUDA"); }

}  // namespace

std::unique_ptr<Executor> make_executor(const char*, Work, const Queue&) { refuse(); }
void probe(int) { refuse(); }
Skips* lasting_skips(int) { refuse(); }
const volatile uint32_t* watch_graph(int, void*) { refuse(); }

}  // namespace fusedopt::cuda
