#include "binding/update.h"

#include <algorithm>
#include <array>
#include <utility>

#include "binding/containers.h"
#include "binding/state_index.h"

namespace py = pybind11;

namespace fusedopt {
namespace {

// Most entries have only the scheme's own key objects, and walking one is quicker than looking
// each of those up. Returns false for any other.
bool walk_entry(PyObject* entry, const Scheme& scheme, ByRole& tensors) {
  PyObject *key, *value;
  Py_ssize_t position = 0;
  for (Py_ssize_t left = PyDict_GET_SIZE(entry); left > 0; --left) {
    PyDict_Next(entry, &position, &key, &value);
    int role = kFirstMoment;
    while (role < kRoles && scheme.keys[role] != key) ++role;
    if (role == kRoles) return false;
    tensors[role] = value;
  }
  return true;
}

// Returns the key of a float moment that the user has set beside 8-bit ones, or else null.
PyObject* read_entry(PyObject* entry, const Scheme& scheme, ByRole& tensors) {
  std::fill(tensors.begin() + kFirstMoment, tensors.end(), nullptr);
  if (!entry || !PyDict_Check(entry) || walk_entry(entry, scheme, tensors)) return nullptr;
  for (int role = kFirstMoment; role < kRoles; ++role) {
    tensors[role] = item_or_null(entry, scheme.keys[role]);
  }
  for (const py::handle key : scheme.float_keys) {
    if (item_or_null(entry, key.ptr())) return key.ptr();
  }
  return nullptr;
}

}  // namespace

// Reading a tensor is a chain of cache misses, so parameters go through in runs: first find the
// run's tensors, then prefetch them all, then read them. find() returns false to pass one over.
template <class Find, class Read>
void Update::read_prefetched(size_t count, Find find, Read read) {
  constexpr size_t kRunLength = 4;
  const Reader::Scope scope;
  extents_.reserve(count);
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
  const Scheme* scheme = nullptr;
  PyObject *params = nullptr, *rule = nullptr;
  size_t start = 0, end = 0;  // The indices of the group's parameters.
  const auto find = [&](size_t index, Candidate& found) {
    while (index == end) {
      params = PyList_GET_ITEM(lists.ptr(), ++group);
      start = std::exchange(end, end + PyList_GET_SIZE(params));
      scheme = &scheme_of(group);
      rule = settings_of(group).rule.ptr();
    }
    PyObject* const param = PyList_GET_ITEM(params, index - start);
    if (param == Py_None) return false;
    found.tensors[kParam] = param;
    found.tensors[kGrad] = nullptr;
    found.scheme = scheme;
    found.rule = rule;
    found.group = group;
    found.index = uint32_t(index);
    found.entry = entries.next_if_for(param);
    found.rival = read_entry(found.entry, *scheme, found.tensors);
    return true;
  };
  read_prefetched(count, find, [&](Candidate& found) {
    ByRole& tensors = found.tensors;
    Fault grad_fault;
    if (!reader_.read_grad(tensors[kParam], builder_.grad(), grad_fault)) return;
    if (!found.entry)
      found.rival = read_entry(entries.search(tensors[kParam]), *found.scheme, tensors);
    add(found, grad_fault, 0);
  });
}

void Update::add_columns(uint32_t group, const py::list& indices, const py::dict& columns,
                         int sharding) {
  const Scheme& scheme = scheme_of(group);
  PyObject* const rule = settings_of(group).rule.ptr();
  ByRole lists;
  for (int role = 0; role < kRoles; ++role) {
    PyObject* list = lists[role] = item_or_null(columns.ptr(), scheme.keys[role]);
    if (list ? length_of(list) != indices.size() : role <= kGrad) {
      throw py::value_error(py::str(scheme.keys[role]).cast<std::string>() +
                            " needs one tensor per parameter");
    }
  }
  const auto find = [&](size_t i, Candidate& found) {
    found = {{}, nullptr, nullptr, &scheme, rule, group, indices[i].cast<uint32_t>()};
    for (int role = 0; role < kRoles; ++role) {
      if (lists[role]) found.tensors[role] = PyList_GET_ITEM(lists[role], i);
    }
    return true;
  };
  read_prefetched(indices.size(), find, [&](const Candidate& found) {
    add(found, reader_.read(found.tensors[kGrad], builder_.grad()), sharding);
  });
}

void Update::add_idle(const py::list& lists, const py::dict& state) {
  const Reader::Scope scope;
  StateIndex entries(state.ptr());
  uint32_t index = 0;
  for (const py::handle list : lists) {
    for (const py::handle param : list) {
      PyObject* const entry = entries.search(param.ptr());
      Fault ignored;
      if (entry && PyObject_IsTrue(entry) == 1 &&
          !reader_.read_grad(param.ptr(), builder_.grad(), ignored) &&
          !builder_.check_param(param.ptr())) {
        extents_.add(builder_.extent(index));
      }
      ++index;
    }
  }
}

SettingsFields Update::settings_of(uint32_t group) const {
  return fields_of<SettingsFields>(py::object(settings_[group]));
}

const Scheme& Update::scheme_of(uint32_t group) {
  const py::handle scheme = settings_of(group).scheme;
  return schemes_.try_emplace(scheme.ptr(), scheme).first->second;
}

void Update::add(const Candidate& candidate, Fault grad_fault, int sharding) {
  const Scheme& scheme = *candidate.scheme;
  Row row{};
  const auto [role, fault] = builder_.build(candidate.tensors, grad_fault, scheme, row);
  if (fault) return refuse(candidate, scheme.keys[role], fault);
  if (candidate.rival) return refuse(candidate, candidate.rival, "belongs to another format");
  const int device = builder_.device();
  Part& part = part_for(candidate.rule, device, sharding, scheme.on_host && device != kCpu);
  extents_.add(builder_.extent(candidate.index));
  builder_.describe_strides(row, part.dims());
  row.group = candidate.group;
  row.index = candidate.index;
  part.add(row);
  reader_.will_write(candidate.tensors[kParam]);
  if (scheme.mirror) reader_.will_write(candidate.tensors[kFirstExtra]);
}

void Update::refuse(const Candidate& candidate, py::handle key, Fault fault) {
  refusals_.append(py::make_tuple(candidate.index, key, fault));
}

Part& Update::part_for(PyObject* rule, int device, int sharding, bool streams) {
  for (const auto& part : parts_) {
    if (part->rule.ptr() == rule && part->device == device && part->sharding == sharding &&
        part->streams == streams) {
      return *part;
    }
  }
  Part& part =
      *parts_.emplace_back(std::make_shared<Part>(rule, device, sharding, streams, settings_));
  part.reserve(still_to_come_);
  return part;
}

}  // namespace fusedopt
