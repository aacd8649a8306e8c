// Built once for each instruction set, like cpu/backend.cpp.
#include "convolution/direct.h"
#include "convolution/winograd.h"

namespace rk::RK_ISA {
namespace {

// A panel is whole bytes of a mask wide, and its sums fit in the registers.
constexpr int kFewestVectors = kLanes < 8 ? 2 : 1, kMostVectors = kLanes == 16 ? 4 : 2;

void run_epilogue(const Convolution& c, Host& host) {
  const int64_t pixels = c.samples * c.out.height * c.out.width, channels = c.out.channels;
  run_ranges(host, pixels, useful_threads(c, 16 * pixels * channels), [&](int64_t i, int64_t end) {
    finish_rows(c, c.input + i * channels, channels, i, end - i, 0, channels);
  });
}

template <int Vectors>
void run(const Convolution& c, Host& host) {
  if (c.route == Route::none) return run_epilogue(c, host);
  if constexpr (Vectors > kFewestVectors) {
    if (c.panel_width < Vectors * kLanes) return run<Vectors / 2>(c, host);
  }
  if (c.route == Route::winograd) return Winograd<Vectors>::run(c, host);
  if (c.route == Route::gather) return run_gather<Vectors>(c, host);
  run_scatter<Vectors>(c, host);
}

}  // namespace

extern const ConvolutionKernels convolution;
const ConvolutionKernels convolution{kFewestVectors * kLanes, kMostVectors * kLanes,
                                     run<kMostVectors>};

}  // namespace rk::RK_ISA
