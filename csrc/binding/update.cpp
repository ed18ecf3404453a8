#include "binding/update.h"

#include <algorithm>
#include <array>
#include <utility>

#include "binding/containers.h"
#include "binding/state_index.h"

namespace py = pybind11;

namespace fusedopt {
namespace {

void read_entry(PyObject* entry, const Storage& storage, ByRole& tensors) {
  const bool is_dict = entry && PyDict_Check(entry);
#pragma GCC unroll 16
  for (int role = kFirstMoment; role < kRoles; ++role) {
    tensors[role] = is_dict ? item_or_null(entry, storage.keys[role]) : nullptr;
  }
}

}  // namespace

// Reading a tensor is a chain of cache misses, so parameters go through in runs: first find the
// run's tensors, then prefetch them all, then read them. find() returns false to pass one over.
template <class Find, class Read>
void Update::read_prefetched(size_t count, Find find, Read read) {
  constexpr size_t kRunLength = 16;
  const Reader::Scope scope;
  std::array<Candidate, kRunLength> run;
  std::array<PyObject*, kRunLength * kRoles> present;
  for (size_t next = 0; next < count;) {
    still_to_come_ = count - next;
    size_t size = 0, found = 0;
    for (; size < kRunLength && next < count; ++next) {
      if (!find(next, run[size])) continue;
      for (PyObject* tensor : run[size++].tensors) {
        if (tensor) __builtin_prefetch(present[found++] = tensor);
      }
    }
    Reader::prefetch(present.data(), found);
    for (size_t i = 0; i < size; ++i) read(run[i]);
  }
}

void Update::add_params(const py::list& lists, const py::dict& state) {
  size_t count = 0;
  for (const py::handle list : lists) count += length_of(list);
  StateIndex entries(state.ptr());
  uint32_t group = -1;
  const Storage* storage = nullptr;
  PyObject* params = nullptr;
  size_t start = 0, end = 0;  // The indices of the group's parameters.
  const auto find = [&](size_t index, Candidate& found) {
    while (index == end) {
      params = PyList_GET_ITEM(lists.ptr(), ++group);
      start = std::exchange(end, end + PyList_GET_SIZE(params));
      storage = &storage_of(group);
    }
    PyObject* const param = PyList_GET_ITEM(params, index - start);
    if (param == Py_None) return false;
    found.tensors[kParam] = param;
    found.tensors[kGrad] = nullptr;
    found.storage = storage;
    found.group = group;
    found.index = uint32_t(index);
    read_entry(entries.next_if_for(param), *storage, found.tensors);
    return true;
  };
  read_prefetched(count, find, [&](Candidate& found) {
    ByRole& tensors = found.tensors;
    Fault grad_fault;
    if (!reader_.read_grad(tensors[kParam], builder_.grad(), grad_fault)) return;
    if (!tensors[kFirstMoment])
      read_entry(entries.search(tensors[kParam]), *found.storage, tensors);
    add(found, grad_fault, 0);
  });
}

void Update::add_columns(uint32_t group, const py::list& indices, const py::dict& columns,
                         int sharding) {
  const Storage& storage = storage_of(group);
  ByRole lists;
  for (int role = 0; role < kRoles; ++role) {
    PyObject* list = lists[role] = item_or_null(columns.ptr(), storage.keys[role]);
    if (list ? length_of(list) != indices.size() : role <= kGrad) {
      throw py::value_error(py::str(storage.keys[role]).cast<std::string>() +
                            " needs one tensor per parameter");
    }
  }
  const auto find = [&](size_t i, Candidate& found) {
    found = {{}, &storage, group, indices[i].cast<uint32_t>()};
    for (int role = 0; role < kRoles; ++role) {
      if (lists[role]) found.tensors[role] = PyList_GET_ITEM(lists[role], i);
    }
    return true;
  };
  read_prefetched(indices.size(), find, [&](const Candidate& found) {
    add(found, reader_.read(found.tensors[kGrad], builder_.grad()), sharding);
  });
}

const Storage& Update::storage_of(uint32_t group) {
  const py::handle storage = fields_of<SettingsFields>(py::object(settings_[group])).storage;
  return storages_.try_emplace(storage.ptr(), storage).first->second;
}

void Update::add(const Candidate& candidate, Fault grad_fault, int sharding) {
  const Storage& storage = *candidate.storage;
  Row row{};
  const auto [role, fault] = builder_.build(candidate.tensors, grad_fault, storage, row);
  if (fault) {
    return refusals_.append(py::make_tuple(candidate.index, py::handle(storage.keys[role]), fault));
  }
  Part& part = part_for(builder_.device(), sharding, storage.on_host && builder_.device() != kCpu);
  builder_.describe_strides(row, part.dims());
  row.group = candidate.group;
  row.index = candidate.index;
  part.add(row);
  reader_.will_write(candidate.tensors[kParam]);
  if (storage.mirror) reader_.will_write(candidate.tensors[kFirstExtra]);
}

Part& Update::part_for(int device, int sharding, bool streams) {
  for (const auto& part : parts_) {
    if (part->device == device && part->sharding == sharding && part->streams == streams)
      return *part;
  }
  Part& part = *parts_.emplace_back(std::make_shared<Part>(device, sharding, streams, settings_));
  part.reserve(still_to_come_);
  return part;
}

}  // namespace fusedopt
