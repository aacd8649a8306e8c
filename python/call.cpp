#include "call.h"

#include <dlfcn.h>
#include <torch/csrc/stable/accelerator.h>
#include <torch/csrc/stable/ops.h>

#include <algorithm>
#include <memory>

#include "backends.h"
#include "core/per_sample.h"

namespace rk::binding {

namespace {

// In the order of Dtype. A bool is read as a byte.
const int32_t kTorchDtypes[] = {aoti_torch_dtype_float32(), aoti_torch_dtype_float64(),
                                aoti_torch_dtype_float16(), aoti_torch_dtype_bfloat16(),
                                aoti_torch_dtype_uint8(),   aoti_torch_dtype_int32(),
                                aoti_torch_dtype_int64()};
const int32_t kBool = aoti_torch_dtype_bool();

int32_t torch_dtype_of(const Tensor& tensor) {
  int32_t dtype;
  TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor.get(), &dtype));
  return dtype;
}

// Past the end of Dtype for a type that no kernel reads.
Dtype dtype_of(int32_t torch_dtype) {
  if (torch_dtype == kBool) return Dtype::u8;
  return Dtype(std::find(std::begin(kTorchDtypes), std::end(kTorchDtypes), torch_dtype) -
               kTorchDtypes);
}

std::string device_name(const Tensor& tensor) {
  if (tensor.is_cuda()) return "cuda:" + std::to_string(tensor.get_device_index());
  return tensor.is_cpu() ? "cpu" : "another kind of device";
}

const Backend& backend_for(const char* op_name, bool is_cuda) {
  if (const Backend* backend = is_cuda ? cuda_backend : cpu_backend) return *backend;
  throw std::runtime_error(std::string(op_name) + ": no kernels are loaded for this device");
}

}  // namespace

Call::Call(const char* op_name, const char* lead_name, const Tensor& lead, bool writes_lead)
    : op_name(op_name),
      is_cuda(lead.is_cuda()),
      device_index(lead.get_device_index()),
      backend(backend_for(op_name, is_cuda)),
      lead_(take(lead_name, lead, Kind::floats, writes_lead)) {
  check(lead_.rank() >= 1, lead_name, " needs a batch dimension, but is a scalar");
}

Argument Call::take(const char* name, const Tensor& tensor, Kind kind, bool is_written) {
  if (seen.empty()) seen.reserve(12);
  if (is_cuda ? !tensor.is_cuda() || tensor.get_device_index() != device_index : !tensor.is_cpu()) {
    const Argument& first = seen.empty() ? Argument{name, &tensor, {}, {}, {}, {}} : seen[0];
    fail(name, " is on ", device_name(tensor), ", but ", first.name, " is on ",
         device_name(*first.tensor));
  }
  const int32_t torch_dtype = torch_dtype_of(tensor);
  const Dtype dtype = dtype_of(torch_dtype);
  const auto expect = [&](bool condition, const char* wanted) {
    if (!condition) fail(name, wanted, ", not ", torch::headeronly::toString(tensor.scalar_type()));
  };
  if (kind == Kind::floats) {
    expect(dtype < Dtype::u8, " must be float32, float64, float16 or bfloat16");
    is_double |= dtype == Dtype::f64;
  } else if (kind == Kind::numbers) {
    expect(dtype <= Dtype::u8, " must be floating point or boolean");
  } else {
    expect(dtype >= Dtype::u8 && dtype <= Dtype::i64 && torch_dtype != kBool,
           " must be class indices (int64, int32 or uint8; soft labels are not supported)");
  }
  void* data = is_written ? tensor.mutable_data_ptr() : const_cast<void*>(tensor.const_data_ptr());
  seen.push_back({name, &tensor, tensor.sizes(), tensor.strides(), dtype, data});
  if (backend.watch) backend.watch(data, seen.back().bytes(), false);
  return seen.back();
}

Argument Call::floats(const char* name, const Tensor& tensor) {
  return take(name, tensor, Kind::floats);
}

Argument Call::numbers(const char* name, const Tensor& tensor) {
  return take(name, tensor, Kind::numbers);
}

Argument Call::check_like_lead(const Argument& argument) const {
  check(argument.sizes.equals(lead_.sizes), argument.name, " has shape ", argument.sizes, ", but ",
        lead_.name, " has shape ", lead_.sizes);
  return argument;
}

Argument Call::floats_like_lead(const char* name, const Tensor& tensor) {
  return check_like_lead(floats(name, tensor));
}

Argument Call::mutable_like_lead(const char* name, const Tensor& tensor) {
  return check_like_lead(take(name, tensor, Kind::floats, true));
}

void Call::check_unaliased(const Argument& written) const {
  check(!written.overlaps_itself(), written.name,
        " is written in place, but its elements share memory; pass a clone()");
  for (const Argument& other : seen) {
    check(other.tensor == written.tensor || !written.may_overlap(other), written.name,
          " is written in place, but shares memory with ", other.name, "; pass a clone()");
  }
}

PerSample Call::labels(const char* name, const Tensor& tensor, int64_t classes) {
  const Argument argument = take(name, tensor, Kind::indices);
  check(argument.rank() == 1 && argument.sizes[0] == samples(), name,
        " must hold one class index for each of the ", samples(), " samples of ", lead_.name,
        ", but has shape ", argument.sizes);
  const PerSample indices{argument.data, argument.dtype, argument.strides[0]};
  for (int64_t i = 0, count = backend.asserts_values ? 0 : samples(); i < count; ++i) {
    const int64_t label = read_index(indices, i);
    check(label >= 0 && label < classes, name, "[", i, "] is ", label,
          ", but the classes are 0 to ", classes - 1);
  }
  return indices;
}

PerSample Call::per_sample(const char* name, const OptionalTensor& tensor, double value,
                           int64_t count) {
  if (!tensor) return {nullptr, Dtype::f32, 0, value};
  const Argument argument = numbers(name, *tensor);
  if (argument.numel() == 1) return {argument.data, argument.dtype, 0};
  check(argument.numel() == count && argument.sizes[0] == count, name, " must hold 1 or ", count,
        " numbers, but has shape ", argument.sizes);
  return {argument.data, argument.dtype, argument.strides[0]};
}

double Call::number_at(const PerSample& numbers, int64_t i) {
  return read_number<double>(numbers, i);
}

Reduction Call::reduction(const std::string& name) const {
  if (name == "mean") return Reduction::mean;
  if (name == "sum") return Reduction::sum;
  check(name == "none", "reduction must be 'mean', 'sum' or 'none', not '", name, "'");
  return Reduction::none;
}

PerSample Call::upstream(const Tensor& grad_output, Reduction reduction) {
  const Argument argument = numbers("grad_output", grad_output);
  if (reduction == Reduction::none) {
    check(argument.rank() == 1 && argument.sizes[0] == samples(), "grad_output must have shape [",
          samples(), "], not ", argument.sizes);
    return {argument.data, argument.dtype, argument.strides[0]};
  }
  check(argument.rank() == 0, "grad_output must be a scalar, but has shape ", argument.sizes);
  return {argument.data, argument.dtype, 0, reduction == Reduction::mean ? 1.0 / samples() : 1.0};
}

void Call::order_rows_by_memory() {
  if (lead_.tensor->is_contiguous()) return;
  for (int d = lead_.rank() - 1; d >= 1; --d) memory_order.push_back(d);
  std::stable_sort(memory_order.begin(), memory_order.end(),
                   [&](int a, int b) { return lead_.strides[a] < lead_.strides[b]; });
}

Operand Call::rows(const Argument& argument, Shape shape, bool follows_lead) const {
  const int rank = shape.size(), missing = rank - argument.rank();
  const auto stride_of = [&](int d) -> int64_t {
    const int64_t size = d < missing ? 1 : argument.sizes[d - missing];
    check(missing >= 0 && (size == 1 || size == shape[d]), argument.name, " has shape ",
          argument.sizes, ", which does not broadcast to ", shape);
    return size == 1 ? 0 : argument.strides[d - missing];
  };
  Operand operand;
  operand.data = argument.data;
  operand.dtype = argument.dtype;
  operand.sample_stride = stride_of(0);
  operand.width = 1;
  for (int i = 0; i + 1 < rank; ++i) {
    const int d = follows_lead && !memory_order.empty() ? memory_order[i] : rank - 1 - i;
    const int64_t size = shape[d], stride = stride_of(d);
    operand.width *= size;
    if (size == 1) continue;
    const int last = operand.rank - 1;
    if (last >= 0 && stride == operand.sizes[last] * operand.strides[last]) {
      operand.sizes[last] *= size;
      continue;
    }
    check(operand.rank < kMaxRank, argument.name, " has more than ", kMaxRank,
          " separately strided dimensions per sample; pass it contiguous()");
    operand.sizes[operand.rank] = size;
    operand.strides[operand.rank++] = stride;
  }
  operand.dense = operand.rank == 0 || (operand.rank == 1 && operand.strides[0] == 1);
  return operand;
}

Dtype Call::result_dtype(std::initializer_list<Dtype> inputs, bool autocast) const {
  const Dtype first = *inputs.begin();
  const bool alike = std::all_of(inputs.begin(), inputs.end(), [&](Dtype d) { return d == first; });
  return alike && !autocast ? first : working_dtype();
}

Tensor Call::announce(Tensor tensor) const {
  if (backend.watch) backend.watch(tensor.data_ptr(), output(tensor).bytes(), true);
  return tensor;
}

Tensor Call::allocate(Shape sizes, const int64_t* strides, Dtype dtype) {
  AtenTensorHandle handle;
  const int32_t device = is_cuda ? aoti_torch_device_type_cuda() : aoti_torch_device_type_cpu();
  TORCH_ERROR_CODE_CHECK(aoti_torch_empty_strided(sizes.size(), sizes.data(), strides,
                                                  kTorchDtypes[int(dtype)], device, device_index,
                                                  &handle));
  return announce(Tensor(handle));
}

Tensor Call::empty(Shape sizes, Dtype dtype) {
  std::vector<int64_t> strides(sizes.size(), 1);
  for (int d = int(sizes.size()) - 1; d > 0; --d) {
    strides[d - 1] = strides[d] * max<int64_t>(sizes[d], 1);
  }
  return allocate(sizes, strides.data(), dtype);
}

Tensor Call::empty_like(const Argument& argument) {
  // The common case skips a trip through the dispatcher.
  if (argument.tensor->is_contiguous()) {
    return allocate(argument.sizes, argument.strides.data(), argument.dtype);
  }
  return announce(torch::stable::empty_like(*argument.tensor));
}

Argument Call::output(const Tensor& tensor) const {
  const Dtype dtype = dtype_of(torch_dtype_of(tensor));
  return {"the result", &tensor, tensor.sizes(), tensor.strides(), dtype, tensor.data_ptr()};
}

Tensor Call::loss(Op& op, Reduction reduction, Dtype dtype) {
  Tensor result = empty(Shape(lead_.sizes.data(), reduction == Reduction::none ? 1 : 0), dtype);
  op.reduction = reduction;
  op.loss = {result.data_ptr(), dtype, 1};
  return result;
}

void Call::launch(int index, const Op& op) {
  std::optional<torch::stable::accelerator::DeviceGuard> guard;
  if (is_cuda) guard.emplace(device_index);
  try {
    backend.launch[index](op, *this);
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(std::string(op_name) + ": " + error.what());
  }
}

void* Call::workspace(size_t bytes) {
  // PyTorch's allocator orders reuse by stream, and serves a graph capture from the graph's pool.
  workspaces.push_back(empty({int64_t(bytes)}, Dtype::u8));
  return workspaces.back().data_ptr();
}

void Call::parallel_for(int64_t count, int64_t grain, Task task, void* context) {
  TORCH_ERROR_CODE_CHECK(torch_parallel_for(0, count, grain, task, context));
}

void* Call::stream() {
  if (!is_cuda) return nullptr;
  // Looked up at run time, because the torch that this was built against may have had no CUDA.
  static const auto current_stream = reinterpret_cast<AOTITorchError (*)(int32_t, void**)>(dlsym(
      dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD), "aoti_torch_get_current_cuda_stream"));
  if (!current_stream) throw std::runtime_error("PyTorch's CUDA library is not loaded");
  void* handle;
  TORCH_ERROR_CODE_CHECK(current_stream(device_index, &handle));
  return handle;
}

}  // namespace rk::binding
