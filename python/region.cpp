#include "region.h"

namespace rk::binding {
namespace {

struct Side {
  Operand operand;
  std::vector<double> values;  // One, one per channel, or none where the host does not read them.
};

Side take_side(Call& call, double value, const OptionalTensor& tensor) {
  if (!tensor) return {{}, {value}};
  Argument argument = call.numbers("bounds", *tensor);
  if (argument.rank() > 1) return {call.rows(argument), {}};

  const Shape shape = call.lead().sizes;
  const int64_t count = argument.numel(), channels = shape.size() > 1 ? shape[1] : 1;
  call.check(count == 1 || count == channels, "bounds has ", count, " values a side, but ",
             call.lead().name, " has ", channels, " channels in its shape ", shape);
  const PerSample numbers{argument.data, argument.dtype, count == 1 ? 0 : argument.strides[0]};
  std::vector<int64_t> sizes(shape.size() - 1, 1), strides(sizes.size(), numbers.stride);
  if (count != 1) sizes[0] = count;
  argument.sizes = Shape(sizes.data(), sizes.size());
  argument.strides = Shape(strides.data(), strides.size());
  Side side{call.rows(argument), {}};
  call.check_values(numbers, count, [&](double each) { side.values.push_back(each); });
  return side;
}

}  // namespace

Region take_region(Call& call, double lower, const OptionalTensor& lowers, double upper,
                   const OptionalTensor& uppers, const OptionalTensor& mask) {
  const Side low = take_side(call, lower, lowers), high = take_side(call, upper, uppers);
  if (!low.values.empty() && !high.values.empty()) {
    for (size_t i = 0; i < max(low.values.size(), high.values.size()); ++i) {
      const double a = low.values[i % low.values.size()], b = high.values[i % high.values.size()];
      call.check(a <= b, "bounds must be (lower, upper) with lower <= upper, not (", a, ", ", b,
                 ")");
    }
  }
  return {low.operand, high.operand, mask ? call.rows(call.numbers("mask", *mask)) : Operand{},
          lower, upper};
}

}  // namespace rk::binding
