// Chooses the instruction set, once, when the kernels are first needed.
#include <cstdlib>
#include <cstring>
#include <stdexcept>

#include "core/executor.h"
#include "cpu/kernels.h"

namespace fusedopt::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // Null if this CPU cannot run them.
};

// The best that this CPU has, from `cap` downwards.
InstructionSet choose(const char* cap) {
#ifdef __x86_64__
  // These also ask whether the operating system saves the registers.
  const bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                    __builtin_cpu_supports("f16c");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
                      __builtin_cpu_supports("avx512vl");
  const InstructionSet best_first[] = {{"avx512", avx512 ? &on_avx512_kernels : nullptr},
                                       {"avx2", avx2 ? &on_avx2_kernels : nullptr},
                                       {"baseline", &on_baseline_kernels}};
#else
  const InstructionSet best_first[] = {
      {"avx512", nullptr}, {"avx2", nullptr}, {"baseline", &on_baseline_kernels}};
#endif
  bool allowed = !cap || !*cap;
  for (const InstructionSet& set : best_first) {
    allowed = allowed || std::strcmp(cap, set.name) == 0;
    if (allowed && set.kernels) return set;
  }
  throw std::invalid_argument("FUSEDOPT_CPU_ISA must be avx512, avx2 or baseline");
}

const InstructionSet& chosen() {
  static const InstructionSet set = choose(std::getenv("FUSEDOPT_CPU_ISA"));
  return set;
}

}  // namespace

const Kernels& best_kernels() { return *chosen().kernels; }
const char* instruction_set() { return chosen().name; }
const char* best_instruction_set() { return choose(nullptr).name; }

}  // namespace fusedopt::cpu
