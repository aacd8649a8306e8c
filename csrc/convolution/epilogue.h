// Bias, residuals, BatchNorm, ReLU and its one-bit mask, applied while an output is in a register.
#pragma once

#include "convolution/product.h"

namespace rk::RK_ISA {

// As in PyTorch, a ReLU passes the gradient of a NaN.
RK_INLINE unsigned passing_lanes(Floats x) {
#if defined(__AVX512F__)
  return _mm512_cmp_ps_mask(x, Floats{}, _CMP_NLE_UQ);
#elif defined(__AVX2__)
  return _mm256_movemask_ps(_mm256_cmp_ps(x, Floats{}, _CMP_NLE_UQ));
#else
  const Words bits = ~(x <= 0) & (1 << lane_numbers<Words>());
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

RK_INLINE Floats keep_lanes(Floats x, unsigned bits) {
#ifdef __AVX512F__
  return _mm512_maskz_mov_ps(bits, x);
#else
  const Words lanes = 1 << lane_numbers<Words>();
  return Floats(Words(x) & ((int(bits) & lanes) == lanes));
#endif
}

RK_INLINE unsigned read_bits(const uint8_t* pixel, uint64_t channel, int count) {
  const uint8_t* from = pixel + channel / 8;
  if (kLanes < 8) return *from >> channel % 8;
  return count > 8 ? from[0] | from[1] << 8 : from[0];
}

// Where a register is half a byte, one thread writes both halves, the lower first.
RK_INLINE void write_bits(uint8_t* pixel, uint64_t channel, int count, unsigned bits) {
  uint8_t* to = pixel + channel / 8;
  bits &= (1u << count) - 1;
  to[0] = kLanes < 8 && channel % 8 ? to[0] | bits << 4 : bits;
  if (count > 8) to[1] = bits >> 8;
}

inline bool does_nothing(const Epilogue& e) {
  return !(e.bias || e.residual || e.sum || e.scale || e.signs || e.relu || e.mask ||
           e.late_residual);
}

// What the epilogue of these pixels will read and write.
inline Prefetcher prefetcher_for(const Convolution& c, int64_t pixel, int64_t pixels) {
  const Epilogue& e = c.epilogue;
  Prefetcher prefetcher;
  const float* const images[] = {e.output, e.sum, e.residual, e.late_residual};
  for (const float* image : images) {
    if (image) prefetcher.add(image + pixel * c.out.channels, pixels * c.out.channels);
  }
  return prefetcher;
}

// Finishes `count` channels, from `channel` on, of `Pixels` neighbouring pixels.
template <int Pixels>
RK_INLINE void finish(const Epilogue& e, int64_t channels, int64_t pixel, int64_t channel,
                      int count, Floats* x) {
  const int64_t first = pixel * channels + channel, bytes = (channels + 7) >> 3;
#define RK_EACH_PIXEL \
  RK_UNROLL           \
  for (int i = 0; i < Pixels; ++i)
  if (e.bias) {
    const Floats bias = load(e.bias + channel, count);
    RK_EACH_PIXEL x[i] += bias;
  }
  if (e.residual) {
    RK_EACH_PIXEL x[i] += load(e.residual + first + i * channels, count);
  }
  if (float* sum = e.sum) {
    RK_EACH_PIXEL store(sum + first + i * channels, x[i], count);
  }
  if (e.scale) {
    const Floats scale = load(e.scale + channel, count);
    const Floats shift = e.shift ? load(e.shift + channel, count) : Floats{};
    RK_EACH_PIXEL x[i] = x[i] * scale + shift;
  }
  if (uint8_t* signs = e.signs) {
    RK_EACH_PIXEL write_bits(signs + (pixel + i) * bytes, channel, count, passing_lanes(x[i]));
  }
  if (e.relu) {
    RK_EACH_PIXEL x[i] = larger(x[i], Floats{});
  }
  if (e.mask) {
    RK_EACH_PIXEL x[i] = keep_lanes(x[i], read_bits(e.mask + (pixel + i) * bytes, channel, count));
  }
  if (e.late_residual) {
    RK_EACH_PIXEL x[i] += load(e.late_residual + first + i * channels, count);
  }
  float* output = e.output + first;
  RK_EACH_PIXEL store(output + i * channels, x[i], count);
#undef RK_EACH_PIXEL
}

__attribute__((noinline)) inline void finish_one(const Epilogue& e, int64_t channels, int64_t pixel,
                                                 int64_t channel, Floats x) {
  finish<1>(e, channels, pixel, channel, min<int64_t>(kLanes, channels - channel), &x);
}

// Finishes the channels from `begin` to `end` of `pixels` pixels, whose values are rows of `from`.
inline void finish_rows(const Convolution& c, const float* from, int64_t stride, int64_t pixel,
                        int64_t pixels, int64_t begin, int64_t end) {
  const Epilogue e = c.epilogue;
  const int64_t channels = c.out.channels;
  for (; pixels > 0; pixels -= 4, pixel += 4, from += 4 * stride) {
    for (int64_t channel = begin; channel < end; channel += kLanes) {
      const float* first = from + (channel - begin);
      const int count = min<int64_t>(kLanes, end - channel);
      const auto finish_four = [&](int count) __attribute__((always_inline)) {
        Floats x[4];
        RK_UNROLL
        for (int i = 0; i < 4; ++i) x[i] = load(first + i * stride, count);
        finish<4>(e, channels, pixel, channel, count, x);
      };
      if (pixels < 4) {
        for (int i = 0; i < pixels; ++i) {
          finish_one(c.epilogue, channels, pixel + i, channel, load(first + i * stride, count));
        }
      } else if (count == kLanes) {
        finish_four(kLanes);
      } else {
        finish_four(count);
      }
    }
  }
}

}  // namespace rk::RK_ISA
