// Ties host resources to the life of a CUDA graph.
#pragma once

#include <cuda_runtime_api.h>

namespace fusedopt::cuda {

bool is_capturing(cudaStream_t stream);

// Calls release(resource), on a thread of CUDA's, once the graph that `stream` is capturing and all
// of its instances are gone. A driver older than 465 cannot tell, and then it is never called.
void when_graph_ends(cudaStream_t stream, void (*release)(void*), void* resource);

}  // namespace fusedopt::cuda
