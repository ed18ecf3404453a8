#include "binding/containers.h"

namespace py = pybind11;

namespace fusedopt {

py::set types_among(const py::list& lists) {
  py::set types;
  PyTypeObject* last = nullptr;
  for (const py::handle list : lists) {
    for (size_t i = 0, count = length_of(list); i < count; ++i) {
      PyObject* const item = PyList_GET_ITEM(list.ptr(), i);
      if (Py_TYPE(item) != last) types.add(py::type::handle_of(item));
      last = Py_TYPE(item);
    }
  }
  return types;
}

py::list values_in(const py::iterable& groups, const py::tuple& names) {
  py::list all;
  for (const py::handle each : groups) {
    const py::dict group = py::reinterpret_borrow<py::object>(each);
    const py::tuple values(names.size());
    for (size_t i = 0; i < names.size(); ++i) {
      PyObject* const found = item_or_null(group.ptr(), PyTuple_GET_ITEM(names.ptr(), i));
      auto value = py::reinterpret_borrow<py::object>(found ? found : Py_None);
      if (PyList_Check(value.ptr())) value = py::tuple(value);
      PyTuple_SET_ITEM(values.ptr(), i, value.release().ptr());
    }
    all.append(values);
  }
  return all;
}

}  // namespace fusedopt
