#include "binding/geometry.h"

#include <algorithm>
#include <numeric>

namespace fusedopt {
namespace {

int64_t stride_of(const TensorView& view, int axis) {
  if (view.strides) return view.strides[axis];
  int64_t stride = 1;
  for (int inner = axis + 1; inner < view.dim; ++inner) stride *= view.sizes[inner];
  return stride;
}

}  // namespace

bool same_shape(const TensorView& a, const TensorView& b) {
  if (a.dim != b.dim) return false;
  for (int axis = 0; axis < a.dim; ++axis) {
    if (a.sizes[axis] != b.sizes[axis]) return false;
  }
  return true;
}

void ElementOrder::follow(const TensorView& param) {
  axes_.clear();
  if (param.is_contiguous) return;
  axes_.resize(param.dim);
  std::iota(axes_.rbegin(), axes_.rend(), 0);
  std::sort(axes_.begin(), axes_.end(),
            [&](int a, int b) { return param.strides[a] < param.strides[b]; });
}

template <class Visitor>
bool ElementOrder::all_dims(const TensorView& view, Visitor accept) const {
  for (int i = 0; i < view.dim; ++i) {
    const int axis = axes_.empty() ? view.dim - 1 - i : axes_[i];
    if (view.sizes[axis] > 1 && !accept(Dim{view.sizes[axis], stride_of(view, axis)})) return false;
  }
  return true;
}

bool ElementOrder::is_one_to_one(const TensorView& view) const {
  int64_t reach = 0;
  return view.is_contiguous || all_dims(view, [&](Dim dim) {
           const bool clears = dim.stride > reach;
           reach += (dim.size - 1) * dim.stride;
           return clears;
         });
}

bool ElementOrder::is_dense(const TensorView& view) const {
  int64_t expected = 1;
  return (axes_.empty() && view.is_contiguous) || all_dims(view, [&](Dim dim) {
           const bool adjoins = dim.stride == expected;
           expected *= dim.size;
           return adjoins;
         });
}

uint32_t ElementOrder::describe(const TensorView& view, std::vector<Dim>& dims) const {
  if (is_dense(view)) return 0;
  const auto start = static_cast<uint32_t>(dims.size());
  // The kernels see a complex number as two real ones.
  const int64_t reals = view.is_complex ? 2 : 1;
  if (view.is_complex) dims.push_back({2, 1});
  all_dims(view, [&](Dim dim) {
    const bool continues =
        dims.size() > start && dim.stride * reals == dims.back().size * dims.back().stride;
    if (continues) {
      dims.back().size *= dim.size;  // One division less per element.
    } else {
      dims.push_back({dim.size, dim.stride * reals});
    }
    return true;
  });
  dims.push_back({0, 0});
  return start;
}

}  // namespace fusedopt
