// Checks one parameter with its gradient and state, and describes them as a Row. Every condition
// that the kernels rely on is tested here, on every step.
#pragma once

#include <array>
#include <vector>

#include "binding/geometry.h"
#include "binding/reader.h"
#include "core/table.h"

namespace fusedopt {

// The tensors of one parameter. Those after kGrad are its state.
enum Role {
  kParam,
  kGrad,
  kExpAvg,
  kExpAvgSq,
  kMaxExpAvgSq,
  kStep,
  kRemainder,
  kMaster,
  kMirror,
  kRoleCount
};

constexpr const char* kRoleNames[kRoleCount] = {"param",      "grad",           "exp_avg",
                                                "exp_avg_sq", "max_exp_avg_sq", "step",
                                                "remainder",  "master",         "mirror"};

// A group's options that decide what state there is. fusedopt/_hyper.py says what each means.
struct Storage {
  bool amsgrad, master_weights, stochastic_rounding, own_step, mirror;

  bool may_have(Role role) const {
    if (role == kMaxExpAvgSq) return amsgrad;
    if (role == kStep) return own_step;
    if (role == kRemainder || role == kMaster) return master_weights;
    return role != kMirror || mirror;
  }
};

struct Refusal {
  Role role;
  Fault fault;  // Null if the parameter is accepted.
};

// Borrowed references; null for a tensor that is not there.
using Tensors = std::array<PyObject*, kRoleCount>;

class RowBuilder {
 public:
  explicit RowBuilder(Reader& reader) : reader_(reader) {}

  // The caller reads the gradient into this first.
  TensorView& grad() { return grad_; }

  // Fills all of `row` but its dims, group and index.
  Refusal build(const Tensors& tensors, Fault grad_fault, const Storage& storage, Row& row);

  // After a successful build.
  int device() const { return param_.device; }
  void describe_strides(Row& row, std::vector<Dim>& dims) const;

 private:
  Fault check_param(PyObject* param);
  Fault check_like_param(const TensorView& view) const;
  Fault read_state(PyObject* tensor, void*& data);
  Refusal read_moments(const Tensors& tensors, Row& row);
  Refusal read_extra(const Tensors& tensors, const Storage& storage, Row& row);
  Fault read_step(PyObject* tensor, Row& row);

  Reader& reader_;
  TensorView param_, grad_, state_;
  ElementOrder order_;
};

}  // namespace fusedopt
