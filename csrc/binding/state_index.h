// Finds each parameter's entry in optimizer.state without hashing it: Tensor.__hash__ is written in
// Python, and would cost as much as all the rest of reading a parameter.
#pragma once

#include <Python.h>

#include <unordered_map>

namespace fusedopt {

class StateIndex {
 public:
  explicit StateIndex(PyObject* dict) : dict_(dict) {}

  // State is made in the order of the parameters, so the next entry is nearly always the one.
  // Like search(), this returns a borrowed reference, or null.
  PyObject* next_if_for(PyObject* param) {
    PyObject *key, *value;
    Py_ssize_t after = position_;
    if (!PyDict_Next(dict_, &after, &key, &value) || key != param) return nullptr;
    position_ = after;
    return value;
  }

  PyObject* search(PyObject* param) {
    if (unordered_.empty()) {
      PyObject *key, *value;
      unordered_.reserve(PyDict_Size(dict_));
      for (Py_ssize_t i = 0; PyDict_Next(dict_, &i, &key, &value);) unordered_[key] = value;
    }
    const auto found = unordered_.find(param);
    return found == unordered_.end() ? nullptr : found->second;
  }

 private:
  PyObject* const dict_;
  Py_ssize_t position_ = 0;
  std::unordered_map<PyObject*, PyObject*> unordered_;
};

}  // namespace fusedopt
