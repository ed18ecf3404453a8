// Keeps thousands of Python objects alive for one update, at a few instructions each.
#pragma once

#include <Python.h>

#include <vector>

#include "core/target.h"

namespace fusedopt {

class References {
 public:
  References() = default;
  References(const References&) = delete;
  References& operator=(const References&) = delete;

  ~References() {
    for (PyObject* object : objects_) Py_DECREF(object);
  }

  FUSEDOPT_INLINE void add(PyObject* object) {
    objects_.push_back(object);
    Py_INCREF(object);
  }

  auto begin() const { return objects_.begin(); }
  auto end() const { return objects_.end(); }

 private:
  std::vector<PyObject*> objects_;
};

}  // namespace fusedopt
