// One call of an op on either device: it checks arguments, allocates results and launches.
#pragma once

#include <torch/csrc/stable/library.h>

#include <initializer_list>
#include <optional>
#include <sstream>
#include <vector>

#include "argument.h"
#include "core/backend.h"

namespace rk::binding {

using OptionalTensor = std::optional<Tensor>;

class Call final : Host {
 public:
  // Every other tensor must be on the device of `lead`, whose first dimension is the batch.
  Call(const char* op_name, const char* lead_name, const Tensor& lead, bool writes_lead = false);

  const Argument& lead() const { return lead_; }
  int64_t samples() const { return lead_.sizes[0]; }

  // Raises ValueError with the op's name and the message parts.
  template <class... Parts>
  void check(bool condition, const Parts&... parts) const {
    if (__builtin_expect(!condition, 0)) fail(parts...);
  }

  Argument floats(const char* name, const Tensor& tensor);
  Argument floats_like_lead(const char* name, const Tensor& tensor);
  // An argument that the kernel writes in place.
  Argument mutable_like_lead(const char* name, const Tensor& tensor);
  // Boolean or floating point. It does not raise the working precision.
  Argument numbers(const char* name, const Tensor& tensor);
  // Refuses `written` if it shares memory with itself or with any other argument seen so far.
  void check_unaliased(const Argument& written) const;

  PerSample labels(const char* name, const Tensor& tensor, int64_t classes);
  // `tensor` holds one number, or one for each of `count`; without it, `value` serves for all.
  PerSample per_sample(const char* name, const OptionalTensor& tensor, double value, int64_t count);
  // Checks each number where the host can read it without waiting. Elsewhere the kernel asserts.
  template <class Check>
  void check_values(const PerSample& numbers, int64_t count, Check check_one) const {
    if (numbers.data && backend.asserts_values) return;
    if (numbers.stride == 0) count = min<int64_t>(count, 1);
    for (int64_t i = 0; i < count; ++i) check_one(number_at(numbers, i));
  }
  Reduction reduction(const std::string& name) const;
  // The gradient of each sample's loss, from the gradient of the reduced loss.
  PerSample upstream(const Tensor& grad_output, Reduction reduction);

  // Rows follow the order of the lead's memory, unless the op cares where an element is.
  void order_rows_by_memory();
  // `argument` broadcast to the lead's shape.
  Operand rows(const Argument& argument) const { return rows(argument, lead_.sizes); }
  // An argument with a shape of its own, in logical order.
  Operand own_rows(const Argument& argument) const { return rows(argument, argument.sizes, false); }

  // float64 if any float argument so far was, and else float32.
  Dtype working_dtype() const { return is_double ? Dtype::f64 : Dtype::f32; }
  // As in PyTorch: the promoted dtype of the inputs, but no half type under autocast.
  Dtype result_dtype(std::initializer_list<Dtype> inputs, bool autocast) const;
  Tensor empty(Shape sizes, Dtype dtype);
  Tensor empty_like(const Argument& argument);
  // The result of `empty` or `empty_like`.
  Argument output(const Tensor& tensor) const;
  // Allocates the loss and points `op` at it.
  Tensor loss(Op& op, Reduction reduction, Dtype dtype);

  // For a kernel that is not one of `AllOps`.
  Host& host() { return *this; }

  template <class Kernel>
  void launch(Kernel& op) {
    if (op.samples == 0) op.samples = samples();
    op.is_double = is_double;
    launch(AllOps::index_of<Kernel>(), op);
  }

 private:
  template <class Part>
  static void print(std::ostream& out, const Part& part) {
    if constexpr (std::is_same_v<Part, Shape>) {
      out << to_string(part);
    } else {
      out << part;
    }
  }

  template <class... Parts>
  [[noreturn]] __attribute__((cold, noinline)) void fail(const Parts&... parts) const {
    std::ostringstream message;
    message << op_name << ": ";
    (print(message, parts), ...);
    throw std::invalid_argument(message.str());
  }

  enum class Kind { floats, numbers, indices };
  Argument take(const char* name, const Tensor& tensor, Kind kind, bool is_written = false);
  Argument check_like_lead(const Argument& argument) const;
  Operand rows(const Argument& argument, Shape shape, bool follows_lead = true) const;
  Tensor allocate(Shape sizes, const int64_t* strides, Dtype dtype);
  Tensor announce(Tensor tensor) const;
  static double number_at(const PerSample& numbers, int64_t i);
  void launch(int index, const Op& op);

  void* workspace(size_t bytes) override;
  void parallel_for(int64_t count, int64_t grain, Task task, void* context) override;
  void* stream() override;

  const char* const op_name;
  const bool is_cuda;
  const int device_index;
  const Backend& backend;
  bool is_double = false;
  std::vector<Argument> seen;
  std::vector<int> memory_order;  // The lead's dimensions after the first, innermost first.
  std::vector<Tensor> workspaces;
  const Argument lead_;
};

}  // namespace rk::binding

// Defines an op's schema and serves both devices with one function.
#define RK_REGISTER(function, name, signature)                                             \
  STABLE_TORCH_LIBRARY_FRAGMENT(robustkernels, m) { m.def(name signature); }               \
  STABLE_TORCH_LIBRARY_IMPL(robustkernels, CPU, m) { m.impl(name, TORCH_BOX(&function)); } \
  STABLE_TORCH_LIBRARY_IMPL(robustkernels, CUDA, m) { m.impl(name, TORCH_BOX(&function)); }
