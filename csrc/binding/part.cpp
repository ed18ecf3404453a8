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

size_t Part::plan_for_cpu(const py::list& rates, py::handle fetch, int threads) {
  executor_ = cpu::make_executor(rule_name().c_str(), finished_work(rates, fetch), threads);
  return executor_->workspace_bytes();
}

size_t Part::plan_for_gpu(const py::list& rates, py::handle fetch, uintptr_t stream, bool exclusive,
                          cuda::HostLink* link) {
  if (streams != (link != nullptr)) throw py::value_error("state on the host needs a conveyor");
  const cuda::Queue queue{device, reinterpret_cast<void*>(stream), exclusive && !sharding, link};
  executor_ = cuda::make_executor(rule_name().c_str(), finished_work(rates, fetch), queue);
  return executor_->workspace_bytes();
}

void Part::start(py::handle workspace) {
  const auto doubles = static_cast<int64_t>(executor().workspace_bytes() / sizeof(double));
  void* const memory = array<void>(workspace, DType::kFloat64, doubles);
  const py::gil_scoped_release release;
  executor().start(memory);
}

void Part::sum_grad_squares(py::handle grad_scale, py::handle total, py::handle spoilt) {
  const Scalar scale = scalar(grad_scale);
  double* const out = array<double>(total, DType::kFloat64, 1);
  double* const flags = array<double>(spoilt, DType::kFloat64, index_limit_);
  const py::gil_scoped_release release;
  executor().sum_grad_squares(scale, out, flags);
}

void Part::update(py::handle grad_scale, py::handle found_inf, py::handle grad_squares,
                  py::handle grad_norm, py::handle spoilt, py::handle trust_ratios,
                  py::handle shard_squares, uintptr_t skips, uint64_t step, bool only_counts) {
  const Control control{scalar(grad_scale),
                        scalar(found_inf),
                        array<double>(grad_squares, DType::kFloat64, 1),
                        array<float>(grad_norm, DType::kFloat32, 1),
                        array<double>(spoilt, DType::kFloat64, index_limit_),
                        array<float>(trust_ratios, DType::kFloat32, index_limit_),
                        reinterpret_cast<Skips*>(skips),
                        step,
                        only_counts};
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
  if (fault) throw py::value_error(std::string("an argument of the update ") + fault);
  return view_;
}

template <class T>
T* Part::array(py::handle tensor_or_none, DType dtype, int64_t least_count) {
  if (tensor_or_none.is_none()) return nullptr;
  const TensorView& view = read(tensor_or_none, least_count);
  if (view.dtype != dtype) throw py::type_error("an argument of the update has the wrong dtype");
  return static_cast<T*>(static_cast<void*>(view.data));
}

Scalar Part::scalar(py::handle number_or_tensor) {
  if (PyFloat_Check(number_or_tensor.ptr()) || PyLong_Check(number_or_tensor.ptr())) {
    return {Scalar::kValue, {number_or_tensor.cast<double>()}};
  }
  const TensorView& view = read(number_or_tensor, 1);
  if (view.dtype != DType::kFloat32 && view.dtype != DType::kFloat64) {
    throw py::type_error("a scalar must be float32 or float64");
  }
  Scalar on_device{view.dtype == DType::kFloat64 ? Scalar::kDoubleAddress : Scalar::kFloatAddress,
                   {}};
  on_device.address = view.data;
  return on_device;
}

Work Part::finished_work(const py::list& rates, py::handle fetch) {
  if (executor_) throw py::value_error("this part has been planned already");
  const auto fetched = [&](py::handle number) -> Scalar {
    if (PyFloat_Check(number.ptr())) return {Scalar::kValue, {PyFloat_AS_DOUBLE(number.ptr())}};
    if (PyLong_Check(number.ptr())) return scalar(number);
    const py::object readable = fetch(number);
    fetched_.append(readable);
    return scalar(readable);
  };
  work_.groups.resize(group_limit_);
  for (int64_t number = 0; number < group_limit_; ++number) {
    Group& group = work_.groups[number];
    const auto settings = fields_of<SettingsFields>(py::object(settings_[number]));
    const auto numbers = settings.numbers.cast<py::tuple>();
    if (numbers.size() > kMostNumbers) throw py::value_error("a group has too many numbers");
    std::transform(numbers.begin(), numbers.end(), group.numbers, fetched);
    group.lr = fetched(py::object(rates[number]));
    group.seed = fields_of<SchemeFields>(settings.scheme).seed.cast<uint64_t>();
  }
  return std::move(work_);
}

}  // namespace fusedopt
