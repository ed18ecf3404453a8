// A group's settings as Python hands them over. fusedopt/_engine/settings.py says what each means.
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <optional>

#include "core/table.h"

namespace fusedopt {

struct RuleFields {
  FUSEDOPT_FIELDS(pybind11::handle, name);
};

struct SettingsFields {
  FUSEDOPT_FIELDS(pybind11::handle, rule, numbers, scheme);
};

struct SchemeFields {
  FUSEDOPT_FIELDS(pybind11::handle, moment_keys, block_keys, weight_keys, count_key, average_key,
                  float_keys, moment_dtype, widens, stochastic_rounding, seed, on_host);
};

// The leading fields of a named tuple. Their names were checked when the backend was loaded.
template <class Fields>
Fields fields_of(pybind11::handle tuple) {
  if (!PyTuple_Check(tuple.ptr()) ||
      size_t(PyTuple_GET_SIZE(tuple.ptr())) < sizeof(Fields) / sizeof(PyObject*)) {
    throw pybind11::type_error("settings must be named tuples from fusedopt._engine");
  }
  Fields fields;
  std::memcpy(static_cast<void*>(&fields), &PyTuple_GET_ITEM(tuple.ptr(), 0), sizeof(Fields));
  return fields;
}

constexpr int kMostWeightKeys = 2;  // One for bf16 parameters and one for fp16.

// The tensors of one parameter. Those after kGrad are its state.
enum Role {
  kParam,
  kGrad,
  kFirstMoment,
  kFirstExtra = kFirstMoment + kMostMomentArrays,
  kCount = kFirstExtra + kMostWeightKeys,
  kCodedLength,
  kAverage,
  kRoles,
  kBlockHeaders = kFirstMoment + kHeaderArray
};

// Borrowed references; null for what is not there.
using ByRole = std::array<PyObject*, kRoles>;

// What state a group's parameters have.
struct Scheme {
  explicit Scheme(pybind11::handle scheme);

  // Whether the array at that position of kExtraArrays is wanted, and under which role.
  std::array<std::optional<Role>, std::size(kExtraArrays)> extra_roles;
  ByRole keys{};
  pybind11::tuple float_keys;
  uint8_t moment_arrays;
  std::optional<DType> moment_dtype;
  bool widens, stochastic_rounding, on_host;
  bool mirror = false;
};

}  // namespace fusedopt
