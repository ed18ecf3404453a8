#include "binding/step.h"

#include <algorithm>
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

void read_entry(PyObject* entry, const Storage& storage, Tensors& tensors) {
  const bool is_dict = entry && PyDict_Check(entry);
#pragma GCC unroll 16
  for (int role = kExpAvg; role < kRoleCount; ++role) {
    const bool wanted = is_dict && storage.may_have(Role(role));
    tensors[role] = wanted ? item_or_null(entry, Role(role)) : nullptr;
  }
}

// Reading a tensor is a chain of cache misses, so parameters go through in chunks: first find the
// chunk's tensors, then prefetch them all, then read them.
template <class Find, class Read>
void in_chunks(size_t count, Find find, Read read) {
  constexpr size_t kChunk = 16;
  std::array<Tensors, kChunk> chunk;
  std::array<PyObject*, kChunk * kRoleCount> present;
  for (size_t first = 0; first < count; first += kChunk) {
    const size_t size = std::min(kChunk, count - first);
    size_t found = 0;
    for (size_t i = 0; i < size; ++i) {
      find(first + i, chunk[i]);
      for (PyObject* tensor : chunk[i]) {
        if (tensor) __builtin_prefetch(present[found++] = tensor);
      }
    }
    Reader::prefetch(present.data(), found);
    for (size_t i = 0; i < size; ++i) read(first + i, chunk[i]);
  }
}

}  // namespace

void Step::add_group(uint32_t group, const Storage& storage, uint32_t first_index,
                     const py::list& params, const py::dict& state) {
  const Reader::Scope scope;
  if (state_index_.dict() != state.ptr()) state_index_.reset(state.ptr());
  const size_t count = params.size();
  const auto find = [&](size_t i, Tensors& tensors) {
    tensors[kParam] = PyList_GET_ITEM(params.ptr(), i);
    tensors[kGrad] = nullptr;
    read_entry(state_index_.next_if_for(tensors[kParam]), storage, tensors);
  };
  in_chunks(count, find, [&](size_t i, Tensors& tensors) {
    Fault grad_fault;
    if (!reader_.read_grad(tensors[kParam], builder_.grad(), grad_fault)) return;
    if (!tensors[kExpAvg]) read_entry(state_index_.search(tensors[kParam]), storage, tensors);
    add({group, uint32_t(first_index + i), 0, count - i}, tensors, grad_fault, storage);
  });
}

void Step::add_columns(uint32_t group, const Storage& storage, const py::list& indices,
                       const py::dict& columns, int sharding) {
  const Reader::Scope scope;
  const size_t count = indices.size();
  Tensors lists;
  for (int role = 0; role < kRoleCount; ++role) {
    PyObject* list = lists[role] = item_or_null(columns.ptr(), Role(role));
    if (list ? !PyList_Check(list) || size_t(PyList_GET_SIZE(list)) != count : role <= kGrad) {
      throw py::value_error(std::string(kRoleNames[role]) + " needs one tensor per parameter");
    }
  }
  const auto find = [&](size_t i, Tensors& tensors) {
    for (int role = 0; role < kRoleCount; ++role) {
      tensors[role] = lists[role] ? PyList_GET_ITEM(lists[role], i) : nullptr;
    }
  };
  in_chunks(count, find, [&](size_t i, const Tensors& tensors) {
    const Fault grad_fault = reader_.read(tensors[kGrad], builder_.grad());
    add({group, indices[i].cast<uint32_t>(), sharding, count - i}, tensors, grad_fault, storage);
  });
}

void Step::add(const Origin& origin, const Tensors& tensors, Fault grad_fault,
               const Storage& storage) {
  Row row{};
  const Refusal refusal = builder_.build(tensors, grad_fault, storage, row);
  if (refusal.fault) {
    return refusals_.append(py::make_tuple(origin.index, kRoleNames[refusal.role], refusal.fault));
  }
  Part& part = part_for(builder_.device(), origin);
  builder_.describe_strides(row, part.dims());
  row.group = origin.group;
  row.index = origin.index;
  part.add(row);
  reader_.will_write(tensors[kParam]);
  if (storage.mirror) reader_.will_write(tensors[kMirror]);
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
