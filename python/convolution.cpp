#include "convolution/convolution.h"

#include <torch/csrc/stable/ops.h>

#include "backends.h"
#include "call.h"

namespace rk::binding {
namespace {

// [B, C, H, W] in channels-last order, or [B, C].
ImageShape image_shape(Call& call, const Argument& image, Dtype dtype = Dtype::f32) {
  call.check(image.dtype == dtype, image.name, " must be ",
             dtype == Dtype::f32 ? "float32" : "uint8");
  const int rank = image.rank();
  call.check((rank == 2 || rank == 4) && image.sizes[0] == call.samples(), image.name,
             " must be a batch of ", call.samples(), " images or rows, but has shape ",
             image.sizes);
  int64_t stride = 1;
  for (const int d : {1, 3, 2, 0}) {
    if (d >= rank) continue;
    call.check(image.sizes[d] > 0 || d == 0, image.name, " has the empty shape ", image.sizes);
    call.check(image.sizes[d] == 1 || image.strides[d] == stride || call.samples() == 0, image.name,
               " must be contiguous, with its channels last");
    stride *= image.sizes[d];
  }
  return {rank == 4 ? image.sizes[2] : 1, rank == 4 ? image.sizes[3] : 1, image.sizes[1]};
}

Route route_named(Call& call, const std::string& name) {
  if (name == "winograd") return Route::winograd;
  if (name == "gather") return Route::gather;
  if (name == "scatter") return Route::scatter;
  call.check(name == "none", "there is no route '", name, "'");
  return Route::none;
}

void take_filters(Call& call, Convolution& c, const Argument& filters,
                  const ConvolutionKernels& kernels) {
  const bool scatters = c.route == Route::scatter;
  const ImageShape &wide = scatters ? c.out : c.in, &narrow = scatters ? c.in : c.out;
  const auto check_axis = [&](Window window, int64_t pixels, int64_t windows) {
    call.check(window.size > 0 && window.stride > 0 && window.padding >= 0,
               "the size and stride must be positive, and the padding not negative");
    call.check(c.route != Route::winograd || (window.size == 3 && window.stride == 1),
               "the route 'winograd' is for 3x3 filters with stride 1");
    const int64_t room = pixels + 2 * window.padding - window.size;
    call.check(room >= 0 && windows == room / window.stride + 1,
               "the sizes of x and the output do not fit the filters");
  };
  check_axis(c.vertical, wide.height, narrow.height);
  check_axis(c.horizontal, wide.width, narrow.width);
  call.check(filters.dtype == Dtype::f32 && filters.rank() == 3 && filters.tensor->is_contiguous(),
             "filters must be contiguous float32 panels");
  c.filters = static_cast<const float*>(filters.data);
  c.panels = filters.sizes[0];
  const int64_t width = c.panel_width = filters.sizes[2];
  call.check(width >= kernels.narrowest_panel && width <= kernels.widest_panel &&
                 (width & (width - 1)) == 0,
             "the filters were packed for another instruction set");
  const int64_t taps = c.vertical.size * c.horizontal.size;
  call.check(filters.sizes[1] == c.in.channels * (scatters ? 1 : taps) &&
                 c.panels == ceil_div(c.out.channels * (scatters ? taps : 1), width),
             "the filters do not take ", c.in.channels, " channels to ", c.out.channels);
}

void convolution(const Tensor& output, OptionalTensor sum, OptionalTensor signs, const Tensor& x,
                 OptionalTensor filters, std::string route, std::vector<int64_t> windows,
                 OptionalTensor bias, OptionalTensor residual, OptionalTensor scale,
                 OptionalTensor shift, bool relu, OptionalTensor mask,
                 OptionalTensor late_residual) {
  Call call("convolution", "output", output, true);
  call.check(output.is_cpu() && cpu_backend->convolution, "it runs only on a CPU");
  const ConvolutionKernels& kernels = *cpu_backend->convolution;
  const Argument input = call.floats("x", x);
  Convolution c{};
  c.route = route_named(call, route);
  c.samples = call.samples();
  c.in = image_shape(call, input);
  c.out = image_shape(call, call.lead());
  c.input = static_cast<const float*>(input.data);
  c.threads = torch::stable::get_num_threads();
  if (c.route == Route::none) {
    call.floats_like_lead("x", x);
  } else {
    call.check(filters && windows.size() == 6, "this route needs filters and their windows");
    c.vertical = {windows[0], windows[1], windows[2]};
    c.horizontal = {windows[3], windows[4], windows[5]};
    take_filters(call, c, call.floats("filters", *filters), kernels);
  }

  std::vector<Argument> written{call.lead()};
  const auto image = [&](const char* name, const OptionalTensor& tensor, bool is_written = false) {
    if (!tensor) return static_cast<float*>(nullptr);
    const Argument argument = call.floats_like_lead(name, *tensor);
    image_shape(call, argument);
    if (is_written) written.push_back(argument);
    return static_cast<float*>(argument.data);
  };
  const auto bits = [&](const char* name, const OptionalTensor& tensor, bool is_written = false) {
    if (!tensor) return static_cast<uint8_t*>(nullptr);
    const Argument argument = call.numbers(name, *tensor);
    const ImageShape shape = image_shape(call, argument, Dtype::u8);
    call.check(shape.height == c.out.height && shape.width == c.out.width &&
                   shape.channels == ceil_div(c.out.channels, 8),
               name, " must have a bit for each output, but has shape ", argument.sizes);
    if (is_written) written.push_back(argument);
    return static_cast<uint8_t*>(argument.data);
  };
  const auto per_channel = [&](const char* name, const OptionalTensor& tensor) -> const float* {
    if (!tensor) return nullptr;
    const Argument argument = call.floats(name, *tensor);
    call.check(argument.dtype == Dtype::f32 && argument.numel() == c.out.channels &&
                   tensor->is_contiguous(),
               name, " must be ", c.out.channels, " contiguous float32 numbers");
    return static_cast<const float*>(argument.data);
  };
  call.check(scale || !shift, "shift needs a scale");
  c.epilogue = {per_channel("bias", bias),
                image("residual", residual),
                image("sum", sum, true),
                per_channel("scale", scale),
                per_channel("shift", shift),
                bits("signs", signs, true),
                relu,
                bits("mask", mask),
                image("late_residual", late_residual),
                static_cast<float*>(call.lead().data)};
  for (const Argument& argument : written) call.check_unaliased(argument);
  if (c.samples > 0) kernels.run(c, call.host());
}

}  // namespace

RK_REGISTER(convolution, "convolution_",
            "(Tensor(a!) output, Tensor(b!)? sum, Tensor(c!)? signs, Tensor x, Tensor? filters,"
            " str route, int[] windows, Tensor? bias, Tensor? residual, Tensor? scale,"
            " Tensor? shift, bool relu, Tensor? mask, Tensor? late_residual) -> ()")

}  // namespace rk::binding
