// Reads at::Tensor directly. Compiled against one torch release, and valid for that one alone.
#include <torch/csrc/autograd/python_variable.h>

#include "binding/reader.h"

namespace fusedopt {
namespace {

bool find_dtype(c10::ScalarType type, TensorView& view) {
  view.is_complex = c10::isComplexType(type);
  switch (type) {
    case at::kFloat:
    case at::kComplexFloat:
      return view.dtype = DType::kFloat32, true;
    case at::kBFloat16:
      return view.dtype = DType::kBFloat16, true;
    case at::kHalf:
    case at::kComplexHalf:
      return view.dtype = DType::kFloat16, true;
    case at::kDouble:
    case at::kComplexDouble:
      return view.dtype = DType::kFloat64, true;
    case at::kShort:
      return view.dtype = DType::kInt16, true;
    default:
      return false;
  }
}

Fault describe(const at::Tensor& tensor, TensorView& view) {
  c10::TensorImpl& impl = *tensor.unsafeGetTensorImpl();
  if (impl.is_python_dispatch()) return faults::kSubclass;
  if (impl.layout() != at::kStrided || impl.is_nested()) return faults::kNotStrided;
  const c10::Device device = impl.device();
  if (!device.is_cuda() && !device.is_cpu()) return faults::kDevice;
  if (!find_dtype(tensor.scalar_type(), view)) return faults::kDType;
  if (impl.is_conj() || impl.is_neg()) return faults::kLazy;
  view.count = impl.numel();
  if (!impl.has_storage() || (view.count > 0 && impl.unsafe_storage().nbytes() == 0)) {
    return faults::kNoMemory;
  }
  view.data = static_cast<char*>(impl.mutable_data());
  if (view.count > 0 && !view.data) return faults::kNoMemory;
  view.device = device.is_cuda() ? device.index() : kCpu;
  view.is_contiguous = impl.is_contiguous();
  const c10::IntArrayRef sizes = impl.sizes();
  view.dim = static_cast<int>(sizes.size());
  view.sizes = sizes.data();
  view.strides = view.is_contiguous ? nullptr : impl.strides().data();
  return nullptr;
}

// isinstance() on torch's metaclass is slow, and a step meets the same two types over and over.
bool is_tensor(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(THPVariableClass));
}

}  // namespace

struct Reader::Held {
  Fault read(const at::Tensor& tensor, TensorView& view) {
    const Fault fault = describe(tensor, view);
    if (!fault && view.device == kCpu) alive.push_back(tensor);
    return fault;
  }

  ~Held() {
    for (PyObject* tensor : written) Py_DECREF(tensor);
  }

  std::vector<at::Tensor> alive;
  std::vector<PyObject*> written;
};

void Reader::initialize() {}
Reader::Reader() : held_(std::make_unique<Held>()) {}
Reader::~Reader() = default;
Reader::Scope::Scope() = default;
Reader::Scope::~Scope() = default;

Fault Reader::read(PyObject* tensor, TensorView& view) {
  return is_tensor(tensor) ? held_->read(THPVariable_Unpack(tensor), view) : faults::kNotATensor;
}

bool Reader::read_grad(PyObject* param, TensorView& view, Fault& fault) {
  if (!is_tensor(param)) return fault = faults::kNotATensor, true;
  const at::Tensor& grad = THPVariable_Unpack(param).unsafeGetTensorImpl()->grad();
  if (!grad.defined()) return false;
  fault = held_->read(grad, view);
  return true;
}

void Reader::will_write(PyObject* tensor) {
  held_->written.push_back(tensor);
  Py_INCREF(tensor);
}

void Reader::mark_written() {
  for (PyObject* tensor : held_->written) {
    c10::TensorImpl& impl = *THPVariable_Unpack(tensor).unsafeGetTensorImpl();
    if (impl.version_counter().enabled()) impl.bump_version();  // Inference tensors have none.
  }
}

}  // namespace fusedopt
