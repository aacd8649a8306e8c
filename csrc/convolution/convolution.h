// A float32 convolution on channels-last images, with what surrounds it in a network fused in.
// Only CPUs have it.
#pragma once

#include <cstdint>

namespace rk {

class Host;

// What happens to each output on its way to memory, in this order. Null pointers are skipped.
// `signs` and `mask` have one bit for each channel, and whole bytes for each pixel.
struct Epilogue {
  const float* bias;
  const float* residual;
  float* sum;  // Receives the value so far.
  const float* scale;
  const float* shift;
  uint8_t* signs;  // Receives where a ReLU would pass a gradient.
  bool relu;
  const uint8_t* mask;
  const float* late_residual;
  float* output;
};

enum class Route {
  none,      // The epilogue alone.
  winograd,  // 3x3 with stride 1.
  gather,    // Each output pixel is the product of its patch with the filters.
  scatter,   // Each input pixel's product with the filters is added to its patch of the output.
};

struct ImageShape {
  int64_t height, width, channels;
};

struct Window {
  int64_t size, stride, padding;
};

struct Convolution {
  Route route;
  int64_t samples;
  ImageShape in, out;
  Window vertical, horizontal;
  const float* input;
  // A matrix, cut into panels of `panel_width` columns. Its rows are (y, x, input channel) and its
  // columns output channels, but for `scatter`: input channels, and (y, x, output channel).
  const float* filters;
  int64_t panels, panel_width;
  Epilogue epilogue;
  int64_t threads;
};

struct ConvolutionKernels {
  // A panel is `lanes` times a power of two wide, between these two.
  int narrowest_panel, widest_panel;
  void (*run)(const Convolution& convolution, Host& host);
};

}  // namespace rk
