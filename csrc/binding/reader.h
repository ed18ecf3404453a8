// Reads torch tensors. This is the only part of a backend that knows torch, and it has two
// implementations: readers/linked.cpp for one torch release, readers/portable.cpp for any.
#pragma once

#include <Python.h>

#include <cstdint>
#include <memory>
#include <vector>

#include "core/layout.h"

namespace fusedopt {

constexpr int kCpu = -1;

// Completes the phrase "the tensor ...". Null means that nothing is wrong.
using Fault = const char*;

// In the order in which both readers look for them.
namespace faults {
constexpr Fault kNotATensor = "is not a tensor";
constexpr Fault kSubclass = "is a tensor subclass whose memory cannot be reached";
constexpr Fault kNotStrided = "is sparse or nested";
constexpr Fault kDevice = "is on neither the CPU nor a CUDA device";
constexpr Fault kLazy = "is a conjugated or negated view";
constexpr Fault kDType = "is not float32, bfloat16, float16, float64 or complex";
constexpr Fault kNoMemory = "has no memory; its storage has been freed or shrunk";
}  // namespace faults

// What a reader finds. Sizes and strides are in the tensor's own elements, complex or not, and
// last until the view is read into again.
struct TensorView {
  char* data;
  int64_t count;
  int device;   // kCpu, or a CUDA device's index.
  DType dtype;  // Of each half, if it is complex.
  bool is_complex;
  bool is_contiguous;
  int dim;
  const int64_t* sizes;
  const int64_t* strides;  // May be null if it is contiguous.

  std::vector<int64_t> storage;  // For a reader that has to copy them.

  // From the first element to just past the last, for a tensor that has any.
  int64_t span() const {
    if (is_contiguous) return count;
    int64_t last = 0;
    for (int axis = 0; axis < dim; ++axis) last += (sizes[axis] - 1) * strides[axis];
    return last + 1;
  }
};

// One per update. It keeps the CPU tensors that it has read alive, because their kernels run
// without the GIL.
class Reader {
 public:
  // Call once, after torch has been imported.
  static void initialize();

  Reader();
  ~Reader();

  // Brackets a run of reads.
  class Scope {
   public:
    Scope();
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    PyObject* context_ = nullptr;
  };

  // A hint that these objects, which need not be tensors, are about to be read.
  static void prefetch(PyObject* const* objects, size_t count);

  Fault read(PyObject* tensor, TensorView& view);

  // Returns false if the parameter has no gradient. Otherwise reads it, and sets `fault`.
  bool read_grad(PyObject* param, TensorView& view, Fault& fault);

  // Notes a tensor that the update is going to write...
  void will_write(PyObject* tensor);
  // ...and raises those tensors' version counters, so that autograd refuses stale graphs.
  void mark_written();

 private:
  struct Held;
  std::unique_ptr<Held> held_;
};

}  // namespace fusedopt
