#include "argument.h"

namespace rk::binding {

int64_t Argument::numel() const {
  int64_t count = 1;
  for (const int64_t size : sizes) count *= size;
  return count;
}

namespace {

// The bytes that a tensor spans once addresses are taken modulo `period`. 0 means no period.
int64_t reach(const Argument& argument, int64_t period) {
  const int64_t item = size_of(argument.dtype);
  int64_t bytes = item;
  for (int d = 0; d < argument.rank(); ++d) {
    const int64_t stride = argument.strides[d] * item;
    if (period == 0 || stride % period != 0) bytes += (argument.sizes[d] - 1) * stride;
  }
  return bytes;
}

}  // namespace

int64_t Argument::bytes() const { return numel() == 0 ? 0 : reach(*this, 0); }

bool Argument::overlaps_itself() const {
  // Each stride must step over everything that the smaller strides reach.
  for (int d = 0; d < rank(); ++d) {
    int64_t below = 0;
    for (int e = 0; e < rank(); ++e) {
      if (e != d && strides[e] <= strides[d]) below += (sizes[e] - 1) * strides[e];
    }
    if (sizes[d] > 1 && strides[d] <= below) return numel() > 0;
  }
  return false;
}

bool Argument::may_overlap(const Argument& other) const {
  const int64_t distance =
      reinterpret_cast<intptr_t>(other.data) - reinterpret_cast<intptr_t>(data);
  if (distance >= bytes() || -distance >= other.bytes()) return false;
  // Interleaved slices of one buffer take different parts of one of its strides.
  for (const int64_t stride : strides) {
    const int64_t period = stride * size_of(dtype);
    if (period == 0) continue;
    const int64_t phase = (distance % period + period) % period;
    if (reach(*this, period) <= phase && phase + reach(other, period) <= period) return false;
  }
  return true;
}

std::string to_string(Shape shape) {
  std::string text = "[";
  for (const int64_t size : shape) text += (text.size() > 1 ? ", " : "") + std::to_string(size);
  return text + "]";
}

}  // namespace rk::binding
