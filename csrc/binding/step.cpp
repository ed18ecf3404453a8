#include "binding/step.h"

#include <array>

namespace py = pybind11;

namespace fusedopt {
namespace {

// Interned, so that finding one in a dict compares pointers.
PyObject* name_of(Role role) {
  static const auto names = [] {
    std::array<PyObject*, kRoleCount> interned{};
    for (int i = 0; i < kRoleCount; ++i) interned[i] = PyUnicode_InternFromString(kRoleNames[i]);
    return interned;
  }();
  return names[role];
}

PyObject* item_or_null(PyObject* dict, Role role) {
  PyObject* item = PyDict_GetItemWithError(dict, name_of(role));
  if (!item && PyErr_Occurred()) throw py::error_already_set();
  return item;
}

class StateDict final : public StateSource {
 public:
  explicit StateDict(PyObject* entry) : entry_(entry && PyDict_Check(entry) ? entry : nullptr) {}
  PyObject* find(Role role) const override { return entry_ ? item_or_null(entry_, role) : nullptr; }

 private:
  PyObject* entry_;
};

class Columns final : public StateSource {
 public:
  Columns(const py::dict& columns, size_t length) {
    for (int role = 0; role < kRoleCount; ++role) {
      PyObject* list = lists_[role] = item_or_null(columns.ptr(), Role(role));
      if (list ? !PyList_Check(list) || size_t(PyList_GET_SIZE(list)) != length : role <= kGrad) {
        throw py::value_error(std::string(kRoleNames[role]) + " needs one tensor per parameter");
      }
    }
  }

  PyObject* find(Role role) const override {
    return lists_[role] ? PyList_GET_ITEM(lists_[role], position) : nullptr;
  }

  size_t position = 0;

 private:
  PyObject* lists_[kRoleCount];
};

}  // namespace

void Step::add_group(uint32_t group, const Storage& storage, uint32_t first_index,
                     const py::list& params, const py::dict& state) {
  const Reader::Scope scope;
  if (state_index_.dict() != state.ptr()) state_index_.reset(state.ptr());
  for (size_t i = 0; i < params.size(); ++i) {
    PyObject* param = PyList_GET_ITEM(params.ptr(), i);
    Fault grad_fault;
    if (!reader_.read_grad(param, builder_.grad(), grad_fault)) continue;
    add({group, uint32_t(first_index + i), 0, params.size() - i}, param, grad_fault,
        StateDict(state_index_.find(param)), storage);
  }
}

void Step::add_columns(uint32_t group, const Storage& storage, const py::list& indices,
                       const py::dict& columns, int sharding) {
  const Reader::Scope scope;
  Columns tensors(columns, indices.size());
  for (size_t& i = tensors.position; i < indices.size(); ++i) {
    const Fault grad_fault = reader_.read(tensors.find(kGrad), builder_.grad());
    add({group, indices[i].cast<uint32_t>(), sharding, indices.size() - i}, tensors.find(kParam),
        grad_fault, tensors, storage);
  }
}

void Step::add(const Origin& origin, PyObject* param, Fault grad_fault, const StateSource& state,
               const Storage& storage) {
  Row row{};
  const Refusal refusal = builder_.build(param, grad_fault, state, storage, row);
  if (refusal.fault) {
    return refusals_.append(py::make_tuple(origin.index, kRoleNames[refusal.role], refusal.fault));
  }
  Part& part = part_for(builder_.device(), origin);
  builder_.describe_strides(row, part.dims());
  row.group = origin.group;
  row.index = origin.index;
  part.add(row);
  reader_.will_write(param);
  if (storage.mirror) reader_.will_write(state.find(kMirror));
}

Part& Step::part_for(int device, const Origin& origin) {
  for (const auto& part : parts_) {
    if (part->device == device && part->sharding == origin.sharding) return *part;
  }
  Part& part = *parts_.emplace_back(std::make_shared<Part>(device, origin.sharding));
  part.reserve(origin.still_to_come);
  return part;
}

}  // namespace fusedopt
