// The part of DLPack's C exchange interface, major version 1, that the portable reader calls. It is
// a stable ABI that recent torch releases publish as Tensor.__dlpack_c_exchange_api__, and it
// answers in one C call what otherwise takes five Python ones.
#pragma once

#include <cstdint>

namespace fusedopt::dlpack {

constexpr const char* kAttribute = "__dlpack_c_exchange_api__";
constexpr const char* kCapsuleName = "dlpack_exchange_api";

enum DeviceType : int32_t { kDeviceCpu = 1, kDeviceCuda = 2 };
enum TypeCode : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kComplex = 5 };

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_index;
  int32_t dim;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* sizes;
  const int64_t* strides;
  uint64_t byte_offset;
};

// Borrows from the Python tensor. Returns 0, or sets a Python exception.
using Describe = int (*)(void* python_tensor, Tensor* out);

struct Exchange {
  uint32_t major_version, minor_version;
  const Exchange* older;
  void* owning_functions[3];
  Describe describe;  // May be null.
};

inline Describe find_describe(const Exchange* exchange) {
  while (exchange && exchange->major_version != 1) exchange = exchange->older;
  return exchange ? exchange->describe : nullptr;
}

}  // namespace fusedopt::dlpack
