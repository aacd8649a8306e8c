// Tensors as the kernels see them: rows of elements, whatever their strides.
#pragma once

#include <torch/csrc/stable/tensor.h>

#include <string>

#include "core/operand.h"

namespace rk::binding {

using torch::stable::Tensor;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

// What one call needs to know of a tensor, fetched once. The tensor must outlive it.
struct Argument {
  const char* name;
  const Tensor* tensor;
  Shape sizes, strides;
  Dtype dtype;
  void* data;

  int rank() const { return sizes.size(); }
  int64_t numel() const;
  // From the first element to the end of the last.
  int64_t bytes() const;
  bool overlaps_itself() const;
  // False only where the two provably share no byte.
  bool may_overlap(const Argument& other) const;
};

std::string to_string(Shape shape);

}  // namespace rk::binding
