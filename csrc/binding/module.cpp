// The Python module of a backend. fusedopt/_native.py describes it for the type checker.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "binding/step.h"

namespace py = pybind11;

namespace fusedopt {
namespace {

// From a fusedopt._hyper.Storage, whose first fields are in this order.
Storage storage_from(const py::tuple& fields) {
  const auto flag = [&](size_t position) { return fields[position].cast<bool>(); };
  return {flag(0), flag(1), flag(2), flag(3), flag(4)};
}

std::optional<std::string> probe_gpu(int device) {
  try {
    cuda::probe(device);
    return std::nullopt;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

// Several backends can be loaded in one process, so the classes are local to this module.
void define(py::module_& module) {
  Reader::initialize();
  module.def("cpu_isa", cpu::instruction_set);
  module.def("probe_gpu", probe_gpu);

  py::class_<Part, std::shared_ptr<Part>>(module, "Part", py::module_local())
      .def_readonly("device", &Part::device)
      .def_readonly("sharding", &Part::sharding)
      .def("__len__", &Part::size)
      .def("plan", &Part::plan)
      .def("start", &Part::start)
      .def("sum_grad_squares", &Part::sum_grad_squares)
      .def("update", &Part::update)
      .def("finish_shards", &Part::finish_shards);

  py::class_<Step>(module, "Step", py::module_local())
      .def(py::init<>())
      .def("add_group",
           [](Step& step, uint32_t group, const py::tuple& storage, uint32_t first_index,
              const py::list& params, const py::dict& state) {
             step.add_group(group, storage_from(storage), first_index, params, state);
           })
      .def("add_columns",
           [](Step& step, uint32_t group, const py::tuple& storage, const py::list& indices,
              const py::dict& columns, int sharding) {
             step.add_columns(group, storage_from(storage), indices, columns, sharding);
           })
      .def_property_readonly("refusals", &Step::refusals)
      .def_property_readonly("parts", &Step::parts)
      .def("mark_written", &Step::mark_written);
}

}  // namespace
}  // namespace fusedopt

PYBIND11_MODULE(FUSEDOPT_MODULE, module) { fusedopt::define(module); }
