// The share of an update that one device runs with one rule, as Python drives it. The methods
// follow Executor's.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>
#include <utility>

#include "binding/reader.h"
#include "binding/scheme.h"
#include "core/executor.h"

namespace fusedopt {

class Part {
 public:
  Part(pybind11::handle rule, int device, int sharding, bool streams, pybind11::list settings)
      : rule(pybind11::reinterpret_borrow<pybind11::object>(rule)),
        device(device),
        sharding(sharding),
        streams(streams),
        settings_(std::move(settings)) {}

  // Each group has a rate. `fetch` turns a rate or a number that is not a float into one, or into a
  // tensor on this device. They return the bytes of workspace that start() needs.
  size_t plan_for_cpu(const pybind11::list& rates, pybind11::handle fetch, int threads);
  size_t plan_for_gpu(const pybind11::list& rates, pybind11::handle fetch, uintptr_t stream,
                      bool exclusive, cuda::HostLink* link);
  void start(pybind11::handle workspace);
  void sum_grad_squares(pybind11::handle grad_scale, pybind11::handle total,
                        pybind11::handle spoilt);
  void update(pybind11::handle grad_scale, pybind11::handle found_inf,
              pybind11::handle grad_squares, pybind11::handle grad_norm, pybind11::handle spoilt,
              pybind11::handle trust_ratios, pybind11::handle shard_squares, uintptr_t skips,
              uint64_t step, bool only_counts);
  void finish_shards();

  void add(const Row& row);
  std::vector<Dim>& dims() { return work_.dims; }
  void reserve(size_t rows) { work_.rows.reserve(rows); }
  size_t size() const { return size_; }

  const pybind11::object rule;
  const int device;
  const int sharding;  // 0 for whole tensors; otherwise it tells apart ways of being sharded.
  const bool streams;  // Its parameters are on a GPU and their state is on the host.

 private:
  std::string rule_name() const { return fields_of<RuleFields>(rule).name.cast<std::string>(); }
  Executor& executor() const;
  const TensorView& read(pybind11::handle tensor, int64_t least_count);
  Scalar scalar(pybind11::handle number_or_tensor);
  Work finished_work(const pybind11::list& rates, pybind11::handle fetch);
  template <class T>
  T* array(pybind11::handle tensor_or_none, DType dtype, int64_t least_count);

  const pybind11::list settings_;
  pybind11::list fetched_;  // The table has only their addresses.
  Work work_;
  size_t size_ = 0;
  int64_t index_limit_ = 0, group_limit_ = 0;
  std::unique_ptr<Executor> executor_;
  Reader reader_;
  TensorView view_;
};

}  // namespace fusedopt
