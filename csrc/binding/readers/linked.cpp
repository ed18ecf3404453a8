// Reads at::Tensor directly. Compiled against one torch release, and valid for that one alone.
#include <pybind11/pybind11.h>
#include <torch/csrc/autograd/python_variable.h>

#include <algorithm>
#include <array>

#include "binding/reader.h"
#include "binding/readers/references.h"

namespace fusedopt {
namespace {

struct KnownDType {
  DType dtype;
  bool is_complex;
  uint8_t element_size;  // 0 for a dtype that the kernels lack.
};

constexpr auto kDTypes = [] {
  std::array<KnownDType, size_t(c10::ScalarType::NumOptions)> known{};
  known[size_t(at::kFloat)] = {DType::kFloat32, false, 4};
  known[size_t(at::kBFloat16)] = {DType::kBFloat16, false, 2};
  known[size_t(at::kHalf)] = {DType::kFloat16, false, 2};
  known[size_t(at::kDouble)] = {DType::kFloat64, false, 8};
  known[size_t(at::kShort)] = {DType::kInt16, false, 2};
  known[size_t(at::kChar)] = {DType::kInt8, false, 1};
  known[size_t(at::kByte)] = {DType::kUInt8, false, 1};
  known[size_t(at::kLong)] = {DType::kInt64, false, 8};
  known[size_t(at::kComplexFloat)] = {DType::kFloat32, true, 8};
  known[size_t(at::kComplexHalf)] = {DType::kFloat16, true, 4};
  known[size_t(at::kComplexDouble)] = {DType::kFloat64, true, 16};
  return known;
}();

// All of this follows from a tensor's dispatch keys, which are nearly always the last one's.
Fault check_kind(const c10::TensorImpl& impl) {
  if (impl.is_python_dispatch()) return faults::kSubclass;
  if (impl.layout() != at::kStrided || impl.is_nested()) return faults::kNotStrided;
  if (!impl.is_cuda() && !impl.is_cpu()) return faults::kDevice;
  return impl.is_conj() || impl.is_neg() ? faults::kLazy : nullptr;
}

// From torch 2.1 on, writers have to ask by another name.
template <class StorageImpl>
auto writable(StorageImpl& storage, int) -> decltype(storage.mutable_data()) {
  return storage.mutable_data();
}
template <class StorageImpl>
void* writable(StorageImpl& storage, ...) {
  return storage.data();
}

FUSEDOPT_INLINE Fault describe(c10::TensorImpl& impl, c10::DispatchKeySet& good_keys,
                               TensorView& view) {
  if (C10_UNLIKELY(impl.key_set() != good_keys)) {
    if (const Fault fault = check_kind(impl)) return fault;
    good_keys = impl.key_set();
  }
  const KnownDType known = kDTypes[size_t(c10::typeMetaToScalarType(impl.dtype()))];
  if (known.element_size == 0) return faults::kDType;
  c10::StorageImpl* const storage = impl.unsafe_storage().unsafeGetStorageImpl();
  if (!storage) return faults::kNoMemory;
  char* const base = static_cast<char*>(writable(*storage, 0));
  const int64_t count = impl.numel(), offset = impl.storage_offset();
  const c10::IntArrayRef sizes = impl.sizes();
  const bool is_contiguous = impl.is_contiguous();
  const int64_t* const strides = is_contiguous ? nullptr : impl.strides().data();
  const c10::Device device = impl.device();
  const size_t bytes = storage->nbytes();

  view.data = base + offset * known.element_size;
  view.count = count;
  view.device = device.is_cuda() ? device.index() : kCpu;
  view.dtype = known.dtype;
  view.is_complex = known.is_complex;
  view.is_contiguous = is_contiguous;
  view.dim = static_cast<int>(sizes.size());
  view.sizes = sizes.data();
  view.strides = strides;
  const bool fits = base && size_t(offset + view.span()) * known.element_size <= bytes;
  return fits || count == 0 ? nullptr : faults::kNoMemory;
}

// THPVariable_Check would go through isinstance() and torch's metaclass.
bool is_tensor(PyObject* object) {
  auto* const tensor_type = reinterpret_cast<PyTypeObject*>(THPVariableClass);
  return Py_TYPE(object) == tensor_type || Py_TYPE(object)->tp_base == tensor_type ||
         PyObject_TypeCheck(object, tensor_type);
}

c10::TensorImpl& impl_of(PyObject* tensor) {
  return *THPVariable_Unpack(tensor).unsafeGetTensorImpl();
}

constexpr size_t kCacheLine = 64;

// Inlined by force: gcc drops calls to a function that does nothing but prefetch.
FUSEDOPT_INLINE void prefetch_bytes(const void* object, size_t size) {
  const auto address = reinterpret_cast<uintptr_t>(object);
#pragma GCC unroll 8
  for (size_t offset = 0; offset < size + kCacheLine; offset += kCacheLine) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + std::min(offset, size - 1)));
  }
}

}  // namespace

struct Reader::Held {
  c10::DispatchKeySet good_keys{c10::DispatchKeySet::FULL};  // No tensor has them all.
  References alive, written;
  std::vector<at::Tensor> alive_grads;  // They may have no Python object.
};

void Reader::initialize() {}
Reader::Reader() : held_(std::make_unique<Held>()) {}
Reader::~Reader() = default;
Reader::Scope::Scope() = default;
Reader::Scope::~Scope() { Py_XDECREF(context_); }

// One link of every chain at a time, so that the misses of different tensors overlap.
void Reader::prefetch(PyObject* const* objects, size_t count) {
  constexpr size_t kMost = 256;
  const c10::TensorImpl* impls[kMost];
  size_t tensors = 0;
  for (size_t i = 0; i < std::min(count, kMost / 2); ++i) {
    if (is_tensor(objects[i]))
      prefetch_bytes(impls[tensors++] = &impl_of(objects[i]), sizeof(c10::TensorImpl));
  }
  const size_t given = tensors;
  for (size_t i = 0; i < tensors; ++i) {
    prefetch_bytes(impls[i]->unsafe_storage().unsafeGetStorageImpl(), kCacheLine);
    if (i >= given || !impls[i]->autograd_meta()) continue;
    const c10::VariableVersion& version = impls[i]->version_counter();
    if (version.enabled()) version.current_version();  // Its address is private; a load will do.
    const at::Tensor& grad = impls[i]->grad();
    if (grad.defined())
      prefetch_bytes(impls[tensors++] = grad.unsafeGetTensorImpl(), sizeof(c10::TensorImpl));
  }
}

Fault Reader::read(PyObject* tensor, TensorView& view) {
  const Fault fault =
      is_tensor(tensor) ? describe(impl_of(tensor), held_->good_keys, view) : faults::kNotATensor;
  if (!fault && view.device == kCpu) held_->alive.add(tensor);
  return fault;
}

bool Reader::read_grad(PyObject* param, TensorView& view, Fault& fault) {
  if (!is_tensor(param)) return fault = faults::kNotATensor, true;
  const at::Tensor& grad = impl_of(param).grad();
  if (!grad.defined()) return false;
  fault = describe(*grad.unsafeGetTensorImpl(), held_->good_keys, view);
  if (!fault && view.device == kCpu) held_->alive_grads.push_back(grad);
  return true;
}

void Reader::will_write(PyObject* tensor) { held_->written.add(tensor); }

void Reader::mark_written() {
  for (PyObject* tensor : held_->written) {
    c10::TensorImpl& impl = impl_of(tensor);
    if (impl.version_counter().enabled()) impl.bump_version();  // Inference tensors have none.
  }
}

}  // namespace fusedopt
