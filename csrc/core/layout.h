// How one parameter, its gradient and its state are stored.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/target.h"

namespace fusedopt {

enum class DType : uint8_t { kFloat32, kBFloat16, kFloat16, kFloat64, kInt16 };

FUSEDOPT_ANYWHERE constexpr int size_of(DType dtype) {
  return dtype == DType::kFloat64 ? 8 : dtype == DType::kFloat32 ? 4 : 2;
}

// Where a weight's value lives. Each has a file in formats/.
enum class Format : uint8_t { kPlain, kRemainder, kMaster, kMirror };

struct Layout {
  DType param;
  DType grad;
  DType state;
  Format format;
  DType extra;      // Of the format's second array; equal to `param` if it has none.
  bool stochastic;  // Stores to bf16 round at random.
  bool amsgrad;
  bool strided;  // The parameter or the gradient is not laid out like the state.

  // A single float64 array is enough to make the arithmetic float64.
  FUSEDOPT_ANYWHERE constexpr bool needs_double() const {
    return param == DType::kFloat64 || grad == DType::kFloat64 || state == DType::kFloat64;
  }

  bool operator==(const Layout& other) const {
    return std::memcmp(this, &other, sizeof(Layout)) == 0;
  }
};

}  // namespace fusedopt
