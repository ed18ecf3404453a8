// Collects the tensors of one update into Parts. Nothing is remembered from one update to the next:
// gradients are reallocated, `.data` is rebound and groups are swapped between them.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <unordered_map>
#include <vector>

#include "binding/part.h"
#include "binding/row_builder.h"

namespace fusedopt {

class Update {
 public:
  // The settings of each group.
  explicit Update(pybind11::list settings) : settings_(std::move(settings)) {}

  // For each group a list of parameters, which are numbered on through all of them. Those that have
  // a gradient are taken, with their entries in `state`. None is passed over.
  void add_params(const pybind11::list& lists, const pybind11::dict& state);

  // Tensors given outright: for "param", "grad" and each key of the state a list as long as
  // `indices`.
  void add_columns(uint32_t group, const pybind11::list& indices, const pybind11::dict& columns,
                   int sharding);

  // Has crossing() also look at those that have state but no gradient.
  void add_idle(const pybind11::list& lists, const pybind11::dict& state);

  // (index, key, fault) for each parameter that was left out. Run no part unless it is empty.
  const pybind11::list& refusals() const { return refusals_; }
  const std::vector<std::shared_ptr<Part>>& parts() const { return parts_; }
  std::vector<uint32_t> crossing() { return extents_.crossing(); }
  void mark_written() { reader_.mark_written(); }

 private:
  struct Candidate {
    ByRole tensors;
    PyObject* entry;  // Null for columns.
    PyObject* rival;  // A key that it must not have.
    const Scheme* scheme;
    PyObject* rule;
    uint32_t group, index;
  };

  template <class Find, class Read>
  void read_prefetched(size_t count, Find find, Read read);
  SettingsFields settings_of(uint32_t group) const;
  const Scheme& scheme_of(uint32_t group);
  void refuse(const Candidate& candidate, pybind11::handle key, Fault fault);
  void add(const Candidate& candidate, Fault grad_fault, int sharding);
  Part& part_for(PyObject* rule, int device, int sharding, bool streams);

  const pybind11::list settings_;
  std::unordered_map<PyObject*, Scheme> schemes_;  // Groups mostly share one.
  Reader reader_;
  RowBuilder builder_{reader_};
  Extents extents_;
  size_t still_to_come_ = 0;
  pybind11::list refusals_;
  std::vector<std::shared_ptr<Part>> parts_;
};

}  // namespace fusedopt
