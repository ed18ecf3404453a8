// How one parameter, its gradient and its state are stored.
#pragma once

#include <cstdint>
#include <cstring>

#include "core/target.h"

namespace fusedopt {

// The floats come first.
enum class DType : uint8_t {
  kFloat32,
  kBFloat16,
  kFloat16,
  kFloat64,
  kInt16,
  kInt8,
  kUInt8,
  kInt64
};

// As torch spells them.
constexpr const char* kDTypeNames[] = {"float32", "bfloat16", "float16", "float64",
                                       "int16",   "int8",     "uint8",   "int64"};

FUSEDOPT_ANYWHERE constexpr bool is_float(DType dtype) { return dtype <= DType::kFloat64; }

// No switch or early return: nvcc turns those into longer kernels.
FUSEDOPT_ANYWHERE constexpr int size_of(DType dtype) {
  const bool is_byte = dtype == DType::kInt8 || dtype == DType::kUInt8;
  const int narrow_size = dtype == DType::kFloat32 ? 4 : is_byte ? 1 : 2;
  return dtype == DType::kFloat64 || dtype == DType::kInt64 ? 8 : narrow_size;
}

// Where a weight's value lives. All but the first have a file in kernel/weights.
enum class Weights : uint8_t { kPlain, kRemainder, kByteRemainder, kMaster, kMirror };

// A format's second array: its key in the state, and the dtypes that go together.
struct ExtraArray {
  Weights format;
  const char* key;
  DType param, extra;
};

constexpr ExtraArray kExtraArrays[] = {
    {Weights::kRemainder, "remainder", DType::kBFloat16, DType::kInt16},
    {Weights::kByteRemainder, "remainder8", DType::kBFloat16, DType::kInt8},
    {Weights::kMaster, "master", DType::kFloat16, DType::kFloat32},
    {Weights::kMirror, "mirror", DType::kFloat32, DType::kBFloat16},
    {Weights::kMirror, "mirror", DType::kFloat32, DType::kFloat16},
};

constexpr int kMostMomentArrays = 3;

// 8-bit moments have a header of 8 bytes for this many elements, in the last of those arrays.
constexpr int kBlockElements = 128, kHeaderArray = kMostMomentArrays - 1;

// How a rule's moments are kept in 8 bits. kernel/moments.h names the file for each.
enum class Coding { kAdam, kSquares, kEven, kLogarithmic };

struct Layout {
  DType param;
  DType grad;
  Weights weights;
  DType extra;    // Of the weights' second array; equal to `param` if there is none.
  DType moments;  // It also says which file in kernel/moments reads them.
  uint8_t moment_count;
  bool stochastic;  // Stores that are narrower than float32 round at random.
  bool strided;     // The parameter or the gradient is not laid out like the state.

  FUSEDOPT_ANYWHERE constexpr bool is_coded() const { return moments == DType::kInt8; }

  // A single float64 array is enough to make the arithmetic float64.
  FUSEDOPT_ANYWHERE constexpr bool needs_double() const {
    return param == DType::kFloat64 || grad == DType::kFloat64 || moments == DType::kFloat64;
  }

  bool operator==(const Layout& other) const {
    return std::memcmp(this, &other, sizeof(Layout)) == 0;
  }
};

}  // namespace fusedopt
