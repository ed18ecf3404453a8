// Host memory that the GPU can reach.
#pragma once

#include <cstddef>

namespace fusedopt::cuda {

// For good: unpinning would synchronize the device.
char* allocate_pinned(size_t bytes);

}  // namespace fusedopt::cuda
