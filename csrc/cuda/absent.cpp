// Stands in for the CUDA executor in a build made without nvcc. The loader never sends such a build
// a CUDA tensor.
#include <stdexcept>

#include "core/executor.h"
#include "core/matrices.h"

namespace fusedopt::cuda {
namespace {

[[noreturn]] void refuse() { throw std::runtime_error("this backend was built without CUDA"); }

}  // namespace

std::unique_ptr<Executor> make_executor(const char*, Work, const Queue&) { refuse(); }
std::unique_ptr<HostLink> make_host_link(int, void*, size_t) { refuse(); }
void pin(int, void*, size_t) { refuse(); }
void unpin(int, void*) { refuse(); }
void* address_on(int, void*) { refuse(); }
void probe(int) { refuse(); }
Skips* lasting_skips(int) { refuse(); }
const volatile uint32_t* watch_graph(int, void*) { refuse(); }
void normalize(const Matrices&, const float*, const float*, float, float) { refuse(); }
void reflect(const Matrices&, int, void*) { refuse(); }

}  // namespace fusedopt::cuda
