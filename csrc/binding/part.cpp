#include "binding/part.h"

#include <algorithm>
#include <utility>

namespace py = pybind11;

namespace fusedopt {

void Part::add(const Row& row) {
  work_.rows.push_back(row);
  size_ += 1;
  index_limit_ = std::max(index_limit_, int64_t{row.index} + 1);
  group_limit_ = std::max(group_limit_, int64_t{row.group} + 1);
}

size_t Part::plan(const std::string& rule, const py::sequence& hypers, uintptr_t stream,
                  int threads) {
  if (executor_) throw py::value_error("this part has been planned already");
  for (int64_t group = 0; group < group_limit_; ++group) {
    work_.groups.push_back(hyper(py::object(hypers[group])));
  }
  executor_ = device == kCpu ? cpu::make_executor(rule.c_str(), std::move(work_), threads)
                             : cuda::make_executor(rule.c_str(), std::move(work_), sharding != 0,
                                                   device, reinterpret_cast<void*>(stream));
  return executor_->workspace_bytes();
}

void Part::start(py::handle workspace) {
  const auto doubles = static_cast<int64_t>(executor().workspace_bytes() / sizeof(double));
  void* const memory = array<void>(workspace, DType::kFloat64, doubles);
  const py::gil_scoped_release release;
  executor().start(memory);
}

void Part::sum_grad_squares(py::handle grad_scale, py::handle total) {
  const Scalar scale = scalar(grad_scale);
  double* const out = array<double>(total, DType::kFloat64, 1);
  const py::gil_scoped_release release;
  executor().sum_grad_squares(scale, out);
}

void Part::update(py::handle grad_scale, py::handle found_inf, py::handle grad_squares,
                  py::handle grad_norm, py::handle trust_ratios, py::handle shard_squares) {
  const Control control{scalar(grad_scale), scalar(found_inf),
                        array<double>(grad_squares, DType::kFloat64, 1),
                        array<float>(grad_norm, DType::kFloat32, 1),
                        array<float>(trust_ratios, DType::kFloat32, index_limit_)};
  auto* const squares = array<Squares<double>>(shard_squares, DType::kFloat64, 2 * index_limit_);
  const py::gil_scoped_release release;
  executor().update(control, squares);
}

void Part::finish_shards() {
  const py::gil_scoped_release release;
  executor().finish_shards();
}

Executor& Part::executor() const {
  if (!executor_) throw py::value_error("this part has not been planned");
  return *executor_;
}

const TensorView& Part::read(py::handle tensor, int64_t least_count) {
  Fault fault = reader_.read(tensor.ptr(), view_);
  if (!fault && (view_.device != device || !view_.is_contiguous || view_.count < least_count)) {
    fault = "is not a long enough dense tensor on the parameters' device";
  }
  if (fault) throw py::value_error(std::string("an argument of the step ") + fault);
  return view_;
}

template <class T>
T* Part::array(py::handle tensor_or_none, DType dtype, int64_t least_count) {
  if (tensor_or_none.is_none()) return nullptr;
  const TensorView& view = read(tensor_or_none, least_count);
  if (view.dtype != dtype) throw py::type_error("an argument of the step has the wrong dtype");
  return static_cast<T*>(static_cast<void*>(view.data));
}

Scalar Part::scalar(py::handle number_or_tensor) {
  if (PyFloat_Check(number_or_tensor.ptr()) || PyLong_Check(number_or_tensor.ptr())) {
    return {number_or_tensor.cast<double>(), nullptr, false};
  }
  const TensorView& view = read(number_or_tensor, 1);
  if (size_of(view.dtype) < 4) throw py::type_error("a scalar must be float32 or float64");
  return {0, view.data, view.dtype == DType::kFloat64};
}

// From a fusedopt._hyper.Hyper, whose fields are in this order. Braces evaluate left to right.
Hyper Part::hyper(py::handle settings) {
  const auto fields = settings.cast<py::tuple>();
  size_t position = 0;
  const auto next = [&]() -> py::handle { return fields[position++]; };
  const auto real = [&] { return next().cast<double>(); };
  const auto flag = [&] { return next().cast<bool>(); };
  return {scalar(next()),
          scalar(next()),
          scalar(next()),
          scalar(next()),
          real(),
          real(),
          real(),
          real(),
          real(),
          next().cast<uint64_t>(),
          static_cast<Correction>(next().cast<uint8_t>()),
          flag(),
          flag(),
          flag(),
          flag()};
}

}  // namespace fusedopt
