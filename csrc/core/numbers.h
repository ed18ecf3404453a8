// The numbers that a group gives its update, as structs whose fields Python knows by name.
#pragma once

#include <cstring>

#include "core/target.h"

// Declares fields together with the list of their names, against which Python checks its own.
#define FUSEDOPT_FIELDS(Type, ...) \
  Type __VA_ARGS__;                \
  static constexpr const char* kFields = #__VA_ARGS__

namespace fusedopt {

// A number that the host knows, or one that only the device that runs the update can read.
struct alignas(16) Scalar {
  enum Kind { kValue, kFloatAddress, kDoubleAddress } kind;
  union {
    double value;
    const void* address;
  };

  FUSEDOPT_ANYWHERE double read() const {
    // Both fields are loaded before either is looked at, so that a row of these reads at once.
    const Scalar copy = *this;
    double result = copy.value;
    if (copy.kind == kFloatAddress) result = *static_cast<const float*>(copy.address);
    if (copy.kind == kDoubleAddress) result = *static_cast<const double*>(copy.address);
    return result;
  }
};

// What every rule has. fusedopt/_engine/settings.py says what each means.
struct SharedNumbers {
  FUSEDOPT_FIELDS(double, count, max_grad_norm, maximize, ema_decay);
};

template <class Numbers>
constexpr int kCountOf = sizeof(Numbers) / sizeof(double);

constexpr int kMostNumbers = 16;  // The shared ones and a rule's own.

template <class Numbers>
FUSEDOPT_ANYWHERE Numbers read_numbers(const Scalar* scalars) {
  double values[kCountOf<Numbers>];
  for (int i = 0; i < kCountOf<Numbers>; ++i) values[i] = scalars[i].read();
  Numbers numbers;
  memcpy(&numbers, values, sizeof(numbers));
  return numbers;
}

}  // namespace fusedopt
