// Python's lists and dicts, and the walks over them that would take Python too long in every step.
#pragma once

#include <pybind11/pybind11.h>

namespace fusedopt {

inline PyObject* item_or_null(PyObject* dict, PyObject* key) {
  PyObject* item = key ? PyDict_GetItemWithError(dict, key) : nullptr;
  if (key && !item && PyErr_Occurred()) throw pybind11::error_already_set();
  return item;
}

inline size_t length_of(pybind11::handle list) {
  if (!PyList_Check(list.ptr())) throw pybind11::type_error("tensors must come in lists");
  return PyList_GET_SIZE(list.ptr());
}

// The classes of all that is in these lists.
pybind11::set types_among(const pybind11::list& lists);

// For each group, a tuple of its values under `names`, with None for those that it lacks. Lists
// become tuples, so that it can be a key.
pybind11::list values_in(const pybind11::iterable& groups, const pybind11::tuple& names);

}  // namespace fusedopt
