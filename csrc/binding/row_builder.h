// Checks one parameter with its gradient and state, and describes them as a Row. Every condition
// that the kernels rely on is tested here, on every update.
#pragma once

#include <vector>

#include "binding/extents.h"
#include "binding/geometry.h"
#include "binding/reader.h"
#include "binding/scheme.h"
#include "core/table.h"

namespace fusedopt {

struct Refusal {
  Role role;
  Fault fault;  // Null if the parameter is accepted.
};

class RowBuilder {
 public:
  explicit RowBuilder(Reader& reader) : reader_(reader) {}

  // The caller reads the gradient into this first.
  TensorView& grad() { return grad_; }

  // Fills all of `row` but its dims, group and index.
  Refusal build(const ByRole& tensors, Fault grad_fault, const Scheme& scheme, Row& row);

  Fault check_param(PyObject* param);

  // After either has succeeded.
  int device() const { return param_.device; }
  Extent extent(uint32_t index) const {
    const auto start = reinterpret_cast<uintptr_t>(param_.data);
    const int64_t bytes = param_.span() * size_of(param_.dtype) * (param_.is_complex ? 2 : 1);
    return {start, param_.count ? start + bytes : start, index};
  }
  void describe_strides(Row& row, std::vector<Dim>& dims) const;

 private:
  Fault check_like_param(const TensorView& view, int device) const;
  Fault read_state(PyObject* tensor, void*& data);
  Refusal read_moments(const ByRole& tensors, const Scheme& scheme, Row& row);
  Refusal read_codes(const ByRole& tensors, Row& row);
  Refusal read_extra(const ByRole& tensors, const Scheme& scheme, Row& row);
  Fault read_count(PyObject* tensor, Row& row);

  Reader& reader_;
  TensorView param_, grad_, state_;
  int state_device_;
  ElementOrder order_;
};

}  // namespace fusedopt
