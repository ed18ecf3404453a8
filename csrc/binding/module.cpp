// The Python module of a backend. fusedopt/_engine/native.py describes it for the type checker.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <optional>
#include <stdexcept>
#include <string>

#include "binding/containers.h"
#include "binding/update.h"
#include "core/matrices.h"
#include "core/rollback.h"

namespace py = pybind11;

namespace fusedopt {
namespace {

// All that Python and the backend have to agree on, by name.
py::dict describe_interface() {
  py::dict interface;
  interface["Settings"] = SettingsFields::kFields;
  interface["Scheme"] = SchemeFields::kFields;
  interface["shared numbers"] = SharedNumbers::kFields;
  for (const RuleFacts& rule : describe_rules()) {
    interface[rule.name] =
        py::make_tuple(rule.numbers, rule.moments, rule.most_moments, rule.layerwise);
  }
  return interface;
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
  module.attr("interface") = describe_interface();
  module.def("cpu_isa", cpu::instruction_set);
  module.def("best_cpu_isa", cpu::best_instruction_set);
  module.def("probe_gpu", probe_gpu);
  module.def("types_among", types_among);
  module.def("values_in", values_in);
  module.def("lasting_skips", [](int device) { return uintptr_t(cuda::lasting_skips(device)); });
  module.def("watch_graph", [](int device, uintptr_t stream) {
    return uintptr_t(cuda::watch_graph(device, reinterpret_cast<void*>(stream)));
  });

  module.def(
      "pin",
      [](int device, uintptr_t memory, size_t bytes) {
        cuda::pin(device, reinterpret_cast<void*>(memory), bytes);
      },
      py::call_guard<py::gil_scoped_release>());
  module.def(
      "unpin",
      [](int device, uintptr_t memory) { cuda::unpin(device, reinterpret_cast<void*>(memory)); },
      py::call_guard<py::gil_scoped_release>());
  module.def("address_on", [](int device, uintptr_t pinned) {
    return uintptr_t(cuda::address_on(device, reinterpret_cast<void*>(pinned)));
  });

  module.def(
      "roll_back",
      [](uintptr_t param, uintptr_t grad, uintptr_t exp_avg, uintptr_t exp_avg_sq, int64_t length,
         double count, double lr, double beta1, double beta2, double eps, double weight_decay,
         int threads) {
        const auto at = [](uintptr_t address) { return reinterpret_cast<float*>(address); };
        cpu::roll_back({at(param), at(grad), at(exp_avg), at(exp_avg_sq), length, count, lr, beta1,
                        beta2, eps, weight_decay},
                       threads);
      },
      py::call_guard<py::gil_scoped_release>());

  py::class_<cuda::Matrices>(module, "Matrices", py::module_local())
      .def(py::init([](int device, uintptr_t stream, uintptr_t data, uint32_t count, int64_t rows,
                       int64_t columns) {
        return cuda::Matrices{
            device, reinterpret_cast<void*>(stream), reinterpret_cast<void*>(data), count, rows,
            columns};
      }))
      .def(
          "normalize",
          [](const cuda::Matrices& target, uintptr_t source, uintptr_t norms, float least_norm,
             float new_norm) {
            cuda::normalize(target, reinterpret_cast<const float*>(source),
                            reinterpret_cast<const float*>(norms), least_norm, new_norm);
          },
          py::call_guard<py::gil_scoped_release>())
      .def(
          "reflect",
          [](const cuda::Matrices& squares, int band, uintptr_t copy) {
            cuda::reflect(squares, band, reinterpret_cast<void*>(copy));
          },
          py::call_guard<py::gil_scoped_release>());

  py::class_<cuda::HostLink>(module, "HostLink", py::module_local())
      .def(py::init([](int device, uintptr_t dock, size_t bytes) {
        return cuda::make_host_link(device, reinterpret_cast<void*>(dock), bytes);
      }))
      .def("drain", &cuda::HostLink::drain, py::call_guard<py::gil_scoped_release>());

  py::class_<Part, std::shared_ptr<Part>>(module, "Part", py::module_local())
      .def_readonly("rule", &Part::rule)
      .def_readonly("device", &Part::device)
      .def_readonly("sharding", &Part::sharding)
      .def_readonly("streams", &Part::streams)
      .def("__len__", &Part::size)
      .def("plan_for_cpu", &Part::plan_for_cpu)
      .def("plan_for_gpu", &Part::plan_for_gpu)
      .def("start", &Part::start)
      .def("sum_grad_squares", &Part::sum_grad_squares)
      .def("update", &Part::update)
      .def("finish_shards", &Part::finish_shards);

  py::class_<Update>(module, "Update", py::module_local())
      .def(py::init<py::list>())
      .def("add_params", &Update::add_params)
      .def("add_columns", &Update::add_columns)
      .def("add_idle", &Update::add_idle)
      .def_property_readonly("refusals", &Update::refusals)
      .def_property_readonly("parts", &Update::parts)
      .def("crossing", &Update::crossing)
      .def("mark_written", &Update::mark_written);
}

}  // namespace
}  // namespace fusedopt

PYBIND11_MODULE(FUSEDOPT_MODULE, module) { fusedopt::define(module); }
