// Reads tensors without torch's headers or libraries, so it works with any torch from 1.7.1 on.
//
// Each call into torch costs up to a tenth of a microsecond and an update makes thousands. So it
// asks a good tensor as few questions as it can, through DLPack's exchange interface where torch
// has it and otherwise through descriptors that it looks up once.
#include <pybind11/pybind11.h>

#include <optional>

#include "binding/reader.h"
#include "binding/readers/dlpack_exchange.h"
#include "binding/readers/references.h"

namespace py = pybind11;

namespace fusedopt {
namespace {

py::object checked(PyObject* result) {
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

struct Property {
  py::object descriptor;
  py::object operator()(PyObject* tensor) const {
    return checked(Py_TYPE(descriptor.ptr())->tp_descr_get(descriptor.ptr(), tensor, nullptr));
  }
};

struct Method {
  py::object descriptor;
  py::object operator()(PyObject* tensor) const {
    return checked(PyObject_Vectorcall(descriptor.ptr(), &tensor, 1, nullptr));
  }
};

bool is_true(const py::object& answer) { return answer.ptr() == Py_True; }

// The descriptor is None where torch is too old to make such a tensor.
template <class Question>
bool affirms(const Question& question, PyObject* tensor) {
  return !question.descriptor.is_none() && is_true(question(tensor));
}

py::object attribute_or_none(py::handle owner, const char* name) {
  return py::getattr(owner, name, py::none());
}

struct KnownDType {
  py::object object;
  DType dtype;
  bool is_complex;
};

struct Torch {
  py::module_ module = py::module_::import("torch");
  py::object tensor = module.attr("Tensor");
  py::object parameter = module.attr("nn").attr("Parameter");
  py::object strided = module.attr("strided");
  py::object plain_dispatch = attribute_or_none(tensor, "__torch_dispatch__");
  py::object disable_torch_function = module.attr("_C").attr("DisableTorchFunction");
  py::module_ compat = py::module_::import("fusedopt._compat");
  py::object increment_versions = compat.attr("increment_versions");
  bool storage_counts_bytes = compat.attr("STORAGE_COUNTS_BYTES").cast<bool>();
  dlpack::Describe exchange = find_exchange(tensor);

  Property grad{tensor.attr("grad")}, dtype{tensor.attr("dtype")}, shape{tensor.attr("shape")},
      device{tensor.attr("device")}, layout{tensor.attr("layout")},
      is_nested{attribute_or_none(tensor, "is_nested")};
  Method data_ptr{tensor.attr("data_ptr")}, is_contiguous{tensor.attr("is_contiguous")},
      stride{tensor.attr("stride")}, storage_offset{tensor.attr("storage_offset")},
      is_conj{attribute_or_none(tensor, "is_conj")}, is_neg{attribute_or_none(tensor, "is_neg")},
      storage{tensor.attr(compat.attr("STORAGE_METHOD"))};

  KnownDType dtypes[11] = {{module.attr("float32"), DType::kFloat32, false},
                           {module.attr("bfloat16"), DType::kBFloat16, false},
                           {module.attr("int16"), DType::kInt16, false},
                           {module.attr("int8"), DType::kInt8, false},
                           {module.attr("uint8"), DType::kUInt8, false},
                           {module.attr("int64"), DType::kInt64, false},
                           {module.attr("float16"), DType::kFloat16, false},
                           {module.attr("float64"), DType::kFloat64, false},
                           {module.attr("complex64"), DType::kFloat32, true},
                           {module.attr("complex128"), DType::kFloat64, true},
                           {attribute_or_none(module, "complex32"), DType::kFloat16, true}};

  // Parsing a torch.device is slow; comparing it with the last one is not.
  py::object last_device = module.attr("device")("cpu");
  int last_device_index = kCpu;

  static dlpack::Describe find_exchange(const py::object& tensor_class) {
    const py::object capsule = attribute_or_none(tensor_class, dlpack::kAttribute);
    if (!PyCapsule_IsValid(capsule.ptr(), dlpack::kCapsuleName)) return nullptr;
    return dlpack::find_describe(
        static_cast<dlpack::Exchange*>(PyCapsule_GetPointer(capsule.ptr(), dlpack::kCapsuleName)));
  }
};

Torch* torch;  // Never destroyed: the interpreter is gone by the time statics are.

bool has_usual_type(PyObject* object) {
  const py::handle type = py::type::handle_of(object);
  return type.is(torch->tensor) || type.is(torch->parameter);
}

bool is_tensor(PyObject* object) {
  return has_usual_type(object) ||
         PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(torch->tensor.ptr()));
}

Fault check_type(PyObject* object) {
  if (has_usual_type(object)) return nullptr;
  if (!is_tensor(object)) return faults::kNotATensor;
  const py::object dispatch = attribute_or_none(py::type::handle_of(object), "__torch_dispatch__");
  return dispatch.is(torch->plain_dispatch) ? nullptr : faults::kSubclass;
}

// Empty for a device that the kernels lack.
std::optional<int> device_of(PyObject* tensor) {
  py::object device = torch->device(tensor);
  if (!device.equal(torch->last_device)) {
    const py::object type = device.attr("type");
    const bool is_cuda = type.equal(py::str("cuda"));
    if (!is_cuda && !type.equal(py::str("cpu"))) return std::nullopt;
    torch->last_device_index = is_cuda ? device.attr("index").cast<int>() : kCpu;
    torch->last_device = std::move(device);
  }
  return torch->last_device_index;
}

bool is_strided(PyObject* tensor) {
  return torch->layout(tensor).is(torch->strided) && !affirms(torch->is_nested, tensor);
}

// torch makes no conjugated view of a real tensor.
bool is_lazy(PyObject* tensor, bool is_real) {
  return affirms(torch->is_neg, tensor) || (!is_real && affirms(torch->is_conj, tensor));
}

bool find_dtype(PyObject* tensor, TensorView& view) {
  const py::object dtype = torch->dtype(tensor);
  for (const KnownDType& known : torch->dtypes) {
    if (known.object.is(dtype)) {
      view.dtype = known.dtype;
      view.is_complex = known.is_complex;
      return true;
    }
  }
  return false;
}

void append(const py::object& integers, std::vector<int64_t>& out) {
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(integers.ptr()); ++i) {
    out.push_back(PyLong_AsLongLong(PyTuple_GET_ITEM(integers.ptr(), i)));
  }
}

void find_shape(PyObject* tensor, TensorView& view) {
  view.storage.clear();
  append(torch->shape(tensor), view.storage);
  view.dim = static_cast<int>(view.storage.size());
  view.count = 1;
  for (const int64_t size : view.storage) view.count *= size;
  view.is_contiguous = view.count <= 1 || is_true(torch->is_contiguous(tensor));
  if (!view.is_contiguous) append(torch->stride(tensor), view.storage);
  view.sizes = view.storage.data();
  view.strides = view.is_contiguous ? nullptr : view.sizes + view.dim;
}

bool has_memory(PyObject* tensor, const TensorView& view) {
  const int64_t offset = PyLong_AsLongLong(torch->storage_offset(tensor).ptr());
  const auto length = static_cast<int64_t>(py::len(torch->storage(tensor)));
  const int element_size = size_of(view.dtype) * (view.is_complex ? 2 : 1);
  const int64_t bytes = torch->storage_counts_bytes ? length : length * element_size;
  // A view into storage that has a size but no address reports null plus its offset.
  const auto address = reinterpret_cast<intptr_t>(view.data);
  return address > offset * element_size && (offset + view.span()) * element_size <= bytes;
}

bool find_dtype(const dlpack::Tensor& tensor, TensorView& view) {
  view.is_complex = tensor.code == dlpack::kComplex;
  const int bits = view.is_complex ? tensor.bits / 2 : tensor.bits;
  if (tensor.code == dlpack::kFloat || view.is_complex) {
    view.dtype = bits == 64 ? DType::kFloat64 : bits == 32 ? DType::kFloat32 : DType::kFloat16;
  } else if (tensor.code == dlpack::kInt) {
    view.dtype = bits == 64 ? DType::kInt64 : bits == 16 ? DType::kInt16 : DType::kInt8;
  } else if (tensor.code == dlpack::kBFloat || tensor.code == dlpack::kUInt) {
    view.dtype = tensor.code == dlpack::kUInt ? DType::kUInt8 : DType::kBFloat16;
  } else {
    return false;
  }
  return bits == 8 * size_of(view.dtype) && tensor.lanes == 1;
}

// Returns false for anything but a plain case, and leaves finding the cause to the slower way.
bool describe_by_exchange(PyObject* object, TensorView& view) {
  dlpack::Tensor tensor;
  if (!torch->exchange) return false;
  if (torch->exchange(object, &tensor) != 0) return PyErr_Clear(), false;
  const bool is_cuda = tensor.device_type == dlpack::kDeviceCuda;
  if (!is_cuda && tensor.device_type != dlpack::kDeviceCpu) return false;
  if (!tensor.data || !find_dtype(tensor, view) || (tensor.dim > 0 && !tensor.strides))
    return false;
  // The exchange passes off torch's narrower integers as bytes.
  if (tensor.bits == 8 && !find_dtype(object, view)) return false;
  view.data = static_cast<char*>(tensor.data) + tensor.byte_offset;
  view.device = is_cuda ? tensor.device_index : kCpu;
  view.dim = tensor.dim;
  view.sizes = tensor.sizes;
  view.strides = tensor.strides;
  view.count = 1;
  view.is_contiguous = true;
  for (int axis = tensor.dim - 1; axis >= 0; --axis) {
    view.is_contiguous &= tensor.sizes[axis] == 1 || tensor.strides[axis] == view.count;
    view.count *= tensor.sizes[axis];
  }
  return view.count > 0;
}

Fault describe_strided(PyObject* tensor, TensorView& view) {
  if (describe_by_exchange(tensor, view)) {
    if (is_lazy(tensor, !view.is_complex)) return faults::kLazy;
  } else {
    const std::optional<int> device = device_of(tensor);
    if (!device) return faults::kDevice;
    const bool is_known = find_dtype(tensor, view);
    if (is_lazy(tensor, is_known && !view.is_complex)) return faults::kLazy;
    if (!is_known) return faults::kDType;
    view.device = *device;
    view.data = static_cast<char*>(PyLong_AsVoidPtr(torch->data_ptr(tensor).ptr()));
    find_shape(tensor, view);
  }
  return view.count == 0 || has_memory(tensor, view) ? nullptr : faults::kNoMemory;
}

Fault describe(PyObject* tensor, TensorView& view) {
  if (const Fault fault = check_type(tensor)) return fault;
  Fault fault = faults::kNoMemory;
  try {
    fault = describe_strided(tensor, view);
  } catch (const py::error_already_set& error) {
    // torch raises when asked for the address of a tensor that has none.
    if (!error.matches(PyExc_RuntimeError)) throw;
  }
  // A sparse tensor has no address and a nested one no shape, so only a refused one can be either.
  return fault && !is_strided(tensor) ? faults::kNotStrided : fault;
}

}  // namespace

struct Reader::Held {
  References alive;
  py::list written;
};

void Reader::initialize() { torch = new Torch; }
Reader::Reader() : held_(std::make_unique<Held>()) {}
Reader::~Reader() = default;

// Otherwise a __torch_function__ mode, such as torch.set_default_device's, would run on each call.
Reader::Scope::Scope() {
  py::object context = torch->disable_torch_function();
  context.attr("__enter__")();
  context_ = context.release().ptr();
}

Reader::Scope::~Scope() {
  const auto context = py::reinterpret_steal<py::object>(context_);
  context.attr("__exit__")(py::none(), py::none(), py::none());
}

// Too little is known here of what lies behind a Python object.
void Reader::prefetch(PyObject* const*, size_t) {}

// Inlining it, and so pybind11, into a caller that is flattened takes gcc many minutes.
[[gnu::noinline]] Fault Reader::read(PyObject* tensor, TensorView& view) {
  const Fault fault = describe(tensor, view);
  if (!fault && view.device == kCpu) held_->alive.add(tensor);
  return fault;
}

bool Reader::read_grad(PyObject* param, TensorView& view, Fault& fault) {
  if (!is_tensor(param)) return fault = faults::kNotATensor, true;
  const py::object grad = torch->grad(param);
  if (grad.is_none()) return false;
  fault = read(grad.ptr(), view);
  return true;
}

void Reader::will_write(PyObject* tensor) { held_->written.append(py::handle(tensor)); }

void Reader::mark_written() { torch->increment_versions(held_->written); }

}  // namespace fusedopt
