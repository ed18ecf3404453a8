// Threads for the CPU kernels. OpenMP would load a second runtime beside torch's, or share torch's
// and hang in a forked child.
#pragma once

#include <cstdint>
#include <functional>

namespace fusedopt::cpu {

// Calls body(begin, end) on disjoint ranges that cover [0, count), from at most `threads` threads,
// the caller's among them. `body` must not throw.
void parallel_for(uint32_t count, int threads, const std::function<void(uint32_t, uint32_t)>& body);

}  // namespace fusedopt::cpu
