// Chooses the instruction set, once, when the kernels are first needed.
#include <array>
#include <cctype>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "core/executor.h"
#include "cpu/kernels.h"

namespace fusedopt::cpu {
namespace {

struct InstructionSet {
  const char* name;
  const Kernels* kernels;  // Null if this CPU cannot run them.
};

std::array<InstructionSet, 4> best_first() {
  const Kernels *avx512 = nullptr, *avx2 = nullptr, *neon = nullptr;
#if defined(__x86_64__)
  // These also ask whether the operating system saves the registers.
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
      __builtin_cpu_supports("f16c")) {
    avx2 = &on_avx2_kernels;
  }
  if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    avx512 = &on_avx512_kernels;
  }
#elif defined(__aarch64__)
  neon = &on_neon_kernels;  // Every such CPU has it.
#endif
  return {{{"avx512", avx512}, {"avx2", avx2}, {"neon", neon}, {"baseline", &on_baseline_kernels}}};
}

// The best that this CPU has, from `cap` downwards.
InstructionSet choose(const std::string& cap) {
  bool allowed = cap.empty();
  for (const InstructionSet& set : best_first()) {
    allowed = allowed || cap == set.name;
    if (allowed && set.kernels) return set;
  }
  throw std::invalid_argument("FUSEDOPT_CPU_ISA must be avx512, avx2, neon or baseline, not " +
                              cap);
}

// "AVX-512" reads as avx512.
std::string users_cap() {
  std::string cap;
  for (const char* letter = std::getenv("FUSEDOPT_CPU_ISA"); letter && *letter; ++letter) {
    const auto byte = static_cast<unsigned char>(*letter);
    if (std::isalnum(byte)) cap += static_cast<char>(std::tolower(byte));
  }
  return cap;
}

const InstructionSet& chosen() {
  static const InstructionSet set = choose(users_cap());
  return set;
}

}  // namespace

const Kernels& best_kernels() { return *chosen().kernels; }
const char* instruction_set() { return chosen().name; }
const char* best_instruction_set() { return choose("").name; }

}  // namespace fusedopt::cpu
