// Collects the tensors of one step into Parts. Nothing is remembered from one step to the next:
// gradients are reallocated, `.data` is rebound and groups are swapped between them.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <vector>

#include "binding/part.h"
#include "binding/row_builder.h"
#include "binding/state_index.h"

namespace fusedopt {

class Step {
 public:
  // An optimizer's group: those of `params` that have a gradient, with their entries in `state`.
  // The first has the index `first_index`.
  void add_group(uint32_t group, const Storage& storage, uint32_t first_index,
                 const pybind11::list& params, const pybind11::dict& state);

  // Tensors given outright: for each role's name a list as long as `indices`.
  void add_columns(uint32_t group, const Storage& storage, const pybind11::list& indices,
                   const pybind11::dict& columns, int sharding);

  // (index, role, fault) for each parameter that was left out. Run no part unless it is empty.
  const pybind11::list& refusals() const { return refusals_; }
  const std::vector<std::shared_ptr<Part>>& parts() const { return parts_; }
  void mark_written() { reader_.mark_written(); }

 private:
  struct Origin {
    uint32_t group, index;
    int sharding;
    size_t still_to_come;
  };

  void add(const Origin& origin, const Tensors& tensors, Fault grad_fault, const Storage& storage);
  Part& part_for(int device, const Origin& origin);

  Reader reader_;
  RowBuilder builder_{reader_};
  StateIndex state_index_;
  pybind11::list refusals_;
  std::vector<std::shared_ptr<Part>> parts_;
};

}  // namespace fusedopt
