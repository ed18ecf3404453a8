#include "binding/row_builder.h"

namespace fusedopt {
namespace {

constexpr Fault kMissing = "is missing";
constexpr Fault kWrongDType = "has the wrong dtype";
constexpr Fault kOtherDevice = "is on another device than the parameter";

bool is_half(DType dtype) { return dtype == DType::kBFloat16 || dtype == DType::kFloat16; }

bool is_on_host(const TensorView& number, DType dtype) {
  return number.device == kCpu && number.dtype == dtype && number.count == 1;
}

template <class T>
T first_of(const TensorView& view) {
  return *reinterpret_cast<const T*>(view.data);
}

// Whether the moments are narrower than they would start, as after model.float().
bool has_narrow_moments(const Layout& layout) {
  if (layout.param == DType::kFloat64) return layout.moments != DType::kFloat64;
  const bool is_plain_bfloat16 =
      layout.param == DType::kBFloat16 && layout.weights == Weights::kPlain;
  return is_half(layout.moments) && !(is_plain_bfloat16 && layout.moments == layout.param);
}

}  // namespace

// Inlining the reads into it saves a twelfth of an update's instructions.
[[gnu::flatten]] Refusal RowBuilder::build(const ByRole& tensors, Fault grad_fault,
                                           const Scheme& scheme, Row& row) {
  if (const Fault fault = check_param(tensors[kParam])) return {kParam, fault};
  if (grad_fault) return {kGrad, grad_fault};
  if (!is_float(grad_.dtype)) return {kGrad, faults::kDType};
  if (const Fault fault = check_like_param(grad_, param_.device)) return {kGrad, fault};

  state_device_ = scheme.on_host ? kCpu : param_.device;
  row.param = param_.data;
  row.grad = grad_.data;
  row.length = param_.count * (param_.is_complex ? 2 : 1);
  Layout& layout = row.layout;
  layout.param = layout.extra = layout.moments = param_.dtype;
  layout.grad = grad_.dtype;
  if (const Refusal refusal = read_moments(tensors, scheme, row); refusal.fault) return refusal;
  if (const Refusal refusal = read_extra(tensors, scheme, row); refusal.fault) return refusal;
  if (scheme.keys[kAverage]) {
    if (const Fault fault = read_state(tensors[kAverage], row.average)) return {kAverage, fault};
    if (state_.dtype != DType::kFloat32) return {kAverage, kWrongDType};
  }

  if (scheme.widens && layout.moment_count && has_narrow_moments(layout)) {
    return {kFirstMoment, kWrongDType};
  }

  const bool rounds_param = layout.weights == Weights::kPlain && is_half(layout.param);
  const bool rounds_moments = layout.moment_count && is_half(layout.moments);
  layout.stochastic = scheme.stochastic_rounding &&
                      (rounds_param || rounds_moments || layout.weights == Weights::kByteRemainder);
  return {kCount, scheme.keys[kCount] ? read_count(tensors[kCount], row) : nullptr};
}

void RowBuilder::describe_strides(Row& row, std::vector<Dim>& dims) const {
  if (param_.is_contiguous && grad_.is_contiguous) return;
  row.param_dims = order_.describe(param_, dims);
  row.grad_dims = order_.describe(grad_, dims);
  row.layout.strided = row.param_dims || row.grad_dims;
}

Fault RowBuilder::check_param(PyObject* param) {
  if (const Fault fault = reader_.read(param, param_)) return fault;
  if (!is_float(param_.dtype)) return faults::kDType;
  order_.follow(param_);
  return order_.is_one_to_one(param_) ? nullptr : "has elements that overlap in memory";
}

Fault RowBuilder::check_like_param(const TensorView& view, int device) const {
  if (!same_shape(view, param_)) return "has another shape than the parameter";
  if (view.device != device) return kOtherDevice;
  return view.is_complex == param_.is_complex ? nullptr : kWrongDType;
}

Fault RowBuilder::read_state(PyObject* tensor, void*& data) {
  if (!tensor) return kMissing;
  if (const Fault fault = reader_.read(tensor, state_)) return fault;
  if (const Fault fault = check_like_param(state_, state_device_)) return fault;
  data = state_.data;
  return order_.is_dense(state_) ? nullptr : "is not laid out like the parameter";
}

Refusal RowBuilder::read_moments(const ByRole& tensors, const Scheme& scheme, Row& row) {
  Layout& layout = row.layout;
  layout.moment_count = scheme.moment_arrays;
  if (scheme.moment_dtype == DType::kInt8) return read_codes(tensors, row);
  for (int i = 0; i < layout.moment_count; ++i) {
    const auto role = Role(kFirstMoment + i);
    if (const Fault fault = read_state(tensors[role], row.moments[i])) return {role, fault};
    if (i == 0) layout.moments = scheme.moment_dtype.value_or(state_.dtype);
    if (!is_float(state_.dtype) || state_.dtype != layout.moments) return {role, kWrongDType};
  }
  return {};
}

Refusal RowBuilder::read_codes(const ByRole& tensors, Row& row) {
  row.layout.moments = DType::kInt8;
  if (param_.is_complex || row.layout.needs_double()) {
    return {kParam, "is complex or float64, or its gradient is, and 8-bit moments serve neither"};
  }
  for (int i = 0; i < row.layout.moment_count; ++i) {
    const auto role = Role(kFirstMoment + i);
    if (const Fault fault = read_state(tensors[role], row.moments[i])) return {role, fault};
    const bool is_last = i + 1 == row.layout.moment_count;
    if (state_.dtype != (is_last ? DType::kUInt8 : DType::kInt8)) return {role, kWrongDType};
  }
  // Codes that were cut or grown can still fill as many blocks, but not with the same elements.
  if (!tensors[kCodedLength] || reader_.read(tensors[kCodedLength], state_) ||
      !is_on_host(state_, DType::kInt64) || first_of<int64_t>(state_) != row.length) {
    return {kCodedLength, "is not the parameter's"};
  }
  if (!tensors[kBlockHeaders]) return {kBlockHeaders, kMissing};
  if (const Fault fault = reader_.read(tensors[kBlockHeaders], state_))
    return {kBlockHeaders, fault};
  row.moments[kHeaderArray] = state_.data;
  const bool fits = state_.dtype == DType::kInt64 && state_.device == state_device_ &&
                    state_.is_contiguous &&
                    state_.count == (row.length + kBlockElements - 1) / kBlockElements;
  return {kBlockHeaders, fits ? nullptr : "are not one for each block"};
}

// Chooses the format of the weights, and reads its second array.
Refusal RowBuilder::read_extra(const ByRole& tensors, const Scheme& scheme, Row& row) {
  Refusal refusal{};
  if (scheme.mirror) refusal = {kParam, "must be float32 to have a 16-bit copy"};
  for (size_t i = 0; i < scheme.extra_roles.size(); ++i) {
    if (!scheme.extra_roles[i]) continue;
    const Role role = *scheme.extra_roles[i];
    if (kExtraArrays[i].param != param_.dtype) {
      const bool is_left_over = !scheme.mirror && tensors[role] && tensors[role] != Py_None;
      if (is_left_over) return {role, "is from before the parameter was cast"};
    } else if (row.layout.weights == Weights::kPlain) {
      if (const Fault fault = read_state(tensors[role], row.extra)) return {role, fault};
      refusal = {role, state_.dtype == kExtraArrays[i].extra ? nullptr : kWrongDType};
      if (refusal.fault) continue;
      row.layout.weights = kExtraArrays[i].format;
      row.layout.extra = state_.dtype;
    }
  }
  return refusal;
}

Fault RowBuilder::read_count(PyObject* tensor, Row& row) {
  if (!tensor) return kMissing;
  if (const Fault fault = reader_.read(tensor, state_)) return fault;
  if (state_.count != 1) return "does not have one element";
  if (state_.device != param_.device) return kOtherDevice;
  row.count = state_.data;
  row.count_dtype = state_.dtype;
  if (state_.is_complex) return kWrongDType;
  // torch's float32 stops counting at 2^24, so it serves only where the host can see that coming.
  const bool can_count = is_on_host(state_, DType::kFloat32) && first_of<float>(state_) < 0x1p24f;
  return can_count || state_.dtype == DType::kFloat64 ? nullptr : kWrongDType;
}

}  // namespace fusedopt
