#include "binding/row_builder.h"

namespace fusedopt {
namespace {

constexpr Fault kMissing = "is missing";
constexpr Fault kWrongDType = "has the wrong dtype";
constexpr Fault kOtherDevice = "is on another device than the parameter";

bool is_float(const TensorView& view) { return view.dtype != DType::kInt16; }
bool is_half(DType dtype) { return dtype == DType::kBFloat16 || dtype == DType::kFloat16; }

}  // namespace

Refusal RowBuilder::build(const Tensors& tensors, Fault grad_fault, const Storage& storage,
                          Row& row) {
  if (const Fault fault = check_param(tensors[kParam])) return {kParam, fault};
  if (grad_fault) return {kGrad, grad_fault};
  if (!is_float(grad_)) return {kGrad, faults::kDType};
  if (const Fault fault = check_like_param(grad_)) return {kGrad, fault};

  row.param = param_.data;
  row.grad = grad_.data;
  row.count = param_.count * (param_.is_complex ? 2 : 1);
  Layout& layout = row.layout;
  layout.param = layout.extra = param_.dtype;
  layout.grad = grad_.dtype;
  layout.amsgrad = storage.amsgrad;
  if (const Refusal refusal = read_moments(tensors, row); refusal.fault) return refusal;
  if (const Refusal refusal = read_extra(tensors, storage, row); refusal.fault) return refusal;

  const bool rounds_param = layout.format == Format::kPlain && is_half(layout.param);
  if (storage.stochastic_rounding && rounds_param && layout.param == DType::kFloat16) {
    return {kParam, "is float16, which stochastic_rounding cannot round; use master_weights"};
  }
  layout.stochastic =
      storage.stochastic_rounding && (rounds_param || layout.state == DType::kBFloat16);
  return {kStep, storage.own_step ? read_step(tensors[kStep], row) : nullptr};
}

void RowBuilder::describe_strides(Row& row, std::vector<Dim>& dims) const {
  if (param_.is_contiguous && grad_.is_contiguous) return;
  row.param_dims = order_.describe(param_, dims);
  row.grad_dims = order_.describe(grad_, dims);
  row.layout.strided = row.param_dims || row.grad_dims;
}

Fault RowBuilder::check_param(PyObject* param) {
  if (const Fault fault = reader_.read(param, param_)) return fault;
  if (!is_float(param_)) return faults::kDType;
  order_.follow(param_);
  return order_.is_one_to_one(param_) ? nullptr : "has elements that overlap in memory";
}

Fault RowBuilder::check_like_param(const TensorView& view) const {
  if (!same_shape(view, param_)) return "has another shape than the parameter";
  if (view.device != param_.device) return kOtherDevice;
  return view.is_complex == param_.is_complex ? nullptr : kWrongDType;
}

Fault RowBuilder::read_state(PyObject* tensor, void*& data) {
  if (!tensor) return kMissing;
  if (const Fault fault = reader_.read(tensor, state_)) return fault;
  if (const Fault fault = check_like_param(state_)) return fault;
  data = state_.data;
  return order_.is_dense(state_) ? nullptr : "is not laid out like the parameter";
}

Refusal RowBuilder::read_moments(const Tensors& tensors, Row& row) {
  const auto read = [&](Role role, void*& data) -> Refusal {
    if (const Fault fault = read_state(tensors[role], data)) return {role, fault};
    if (role == kExpAvg) row.layout.state = state_.dtype;
    return {role, is_float(state_) && state_.dtype == row.layout.state ? nullptr : kWrongDType};
  };
  Refusal refusal = read(kExpAvg, row.exp_avg);
  if (!refusal.fault) refusal = read(kExpAvgSq, row.exp_avg_sq);
  if (!refusal.fault && row.layout.amsgrad) refusal = read(kMaxExpAvgSq, row.max_exp_avg_sq);
  return refusal;
}

// Chooses the storage format, and reads its second array.
Refusal RowBuilder::read_extra(const Tensors& tensors, const Storage& storage, Row& row) {
  const auto use = [&](Format format, Role role, auto accepts) -> Refusal {
    if (const Fault fault = read_state(tensors[role], row.extra)) return {role, fault};
    row.layout.format = format;
    row.layout.extra = state_.dtype;
    return {role, accepts(state_.dtype) ? nullptr : kWrongDType};
  };
  if (storage.mirror) {
    if (param_.dtype != DType::kFloat32) return {kParam, "must be float32 to have a 16-bit copy"};
    return use(Format::kMirror, kMirror, is_half);
  }
  if (storage.master_weights && param_.dtype == DType::kBFloat16) {
    return use(Format::kRemainder, kRemainder, [](DType dtype) { return dtype == DType::kInt16; });
  }
  if (storage.master_weights && param_.dtype == DType::kFloat16) {
    return use(Format::kMaster, kMaster, [](DType dtype) { return dtype == DType::kFloat32; });
  }
  return {};
}

Fault RowBuilder::read_step(PyObject* tensor, Row& row) {
  if (!tensor) return kMissing;
  if (const Fault fault = reader_.read(tensor, state_)) return fault;
  if (state_.count != 1) return "does not have one element";
  if (state_.device != param_.device) return kOtherDevice;
  row.step = reinterpret_cast<float*>(state_.data);
  return state_.dtype == DType::kFloat32 && !state_.is_complex ? nullptr : kWrongDType;
}

}  // namespace fusedopt
