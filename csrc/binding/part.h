// The share of a step that one device runs, as Python drives it. The methods follow Executor's.
#pragma once

#include <pybind11/pybind11.h>

#include <memory>
#include <string>

#include "binding/reader.h"
#include "core/executor.h"

namespace fusedopt {

class Part {
 public:
  Part(int device, int sharding) : device(device), sharding(sharding) {}

  // Returns the bytes of workspace that start() needs.
  size_t plan(const std::string& rule, const pybind11::sequence& hypers, uintptr_t stream,
              int threads);
  void start(pybind11::handle workspace);
  void sum_grad_squares(pybind11::handle grad_scale, pybind11::handle total);
  void update(pybind11::handle grad_scale, pybind11::handle found_inf,
              pybind11::handle grad_squares, pybind11::handle grad_norm,
              pybind11::handle trust_ratios, pybind11::handle shard_squares);
  void finish_shards();

  void add(const Row& row);
  std::vector<Dim>& dims() { return work_.dims; }
  void reserve(size_t rows) { work_.rows.reserve(rows); }
  size_t size() const { return size_; }

  const int device;
  const int sharding;  // 0 for whole tensors; otherwise it tells apart ways of being sharded.

 private:
  Executor& executor() const;
  const TensorView& read(pybind11::handle tensor, int64_t least_count);
  Scalar scalar(pybind11::handle number_or_tensor);
  Hyper hyper(pybind11::handle settings);
  template <class T>
  T* array(pybind11::handle tensor_or_none, DType dtype, int64_t least_count);

  Work work_;
  size_t size_ = 0;
  int64_t index_limit_ = 0, group_limit_ = 0;
  std::unique_ptr<Executor> executor_;
  Reader reader_;
  TensorView view_;
};

}  // namespace fusedopt
