// Relates the memory orders of tensors that have one shape.
#pragma once

#include <cstdint>
#include <vector>

#include "binding/reader.h"
#include "core/table.h"

namespace fusedopt {

bool same_shape(const TensorView& a, const TensorView& b);

// The order in which the kernels number a parameter's elements: by its strides, smallest first. So
// a transposed or channels_last parameter costs nothing, as long as its state is laid out like it.
class ElementOrder {
 public:
  void follow(const TensorView& param);

  // False unless every stride clears all the smaller ones, as in any slice of a permuted tensor.
  bool is_one_to_one(const TensorView& view) const;

  // Whether element i is at offset i.
  bool is_dense(const TensorView& view) const;

  // Returns 0 for a dense view. Otherwise appends its Dim list, and returns where that starts.
  uint32_t describe(const TensorView& view, std::vector<Dim>& dims) const;

 private:
  // Offers the view's dimensions in this order, but for those of size 1, until one is refused.
  template <class Visitor>
  bool all_dims(const TensorView& view, Visitor accept) const;

  std::vector<int> axes_;  // Innermost first. Empty for the row-major order.
};

}  // namespace fusedopt
