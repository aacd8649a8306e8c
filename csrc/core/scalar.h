// Scalar forms of the functions that the ops call, and the 16-bit storage formats.
#pragma once

#include <math.h>
#include <string.h>

#include <type_traits>

#include "core/operand.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace rk {

template <class Real>
struct Limits;

template <>
struct Limits<float> {
  static constexpr float largest = 0x1.fffffep127f, tiny = 0x1p-126f, epsilon = 0x1p-23f;
  static constexpr float infinity = __builtin_huge_valf();
};

template <>
struct Limits<double> {
  static constexpr double largest = 0x1.fffffffffffffp1023, tiny = 0x1p-1022, epsilon = 0x1p-52;
  static constexpr double infinity = __builtin_huge_val();
};

template <class T>
using IfNumber = std::enable_if_t<std::is_arithmetic_v<T>, T>;

// `max` and `min` keep a NaN in their first argument and ignore one in their second.
template <class T>
RK_INLINE IfNumber<T> max(T a, T b) {
  return a < b ? b : a;
}
template <class T>
RK_INLINE IfNumber<T> min(T a, T b) {
  return b < a ? b : a;
}
template <class T>
RK_INLINE IfNumber<T> select(bool condition, T yes, T no) {
  return condition ? yes : no;
}

RK_INLINE float abs(float x) { return ::fabsf(x); }
RK_INLINE double abs(double x) { return ::fabs(x); }
RK_INLINE float exp(float x) { return ::expf(x); }
RK_INLINE double exp(double x) { return ::exp(x); }
RK_INLINE float log(float x) { return ::logf(x); }
RK_INLINE double log(double x) { return ::log(x); }
RK_INLINE float sqrt(float x) { return ::sqrtf(x); }
RK_INLINE double sqrt(double x) { return ::sqrt(x); }

template <class T>
RK_INLINE T clamp(T x, T lower, T upper) {
  return min(max(x, lower), upper);
}

template <class To, class From>
RK_INLINE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof(To));
  return to;
}

struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  RK_INLINE explicit BFloat16(float x) {
#ifdef __CUDA_ARCH__
    bits = __bfloat16_as_ushort(__float2bfloat16_rn(x));
#else
    const auto word = bit_cast<uint32_t>(x);
    bits = x != x ? 0x7fc0 : (word + 0x7fff + (word >> 16 & 1)) >> 16;
#endif
  }
  RK_INLINE operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

struct Float16 {
  uint16_t bits;

  Float16() = default;
  RK_INLINE explicit Float16(float x) {
#ifdef __CUDA_ARCH__
    bits = __half_as_ushort(__float2half_rn(x));
#else
    const float size = abs(x);
    const auto word = bit_cast<uint32_t>(size);
    if (!(size < 65520.f)) {
      bits = x != x ? 0x7e00 : 0x7c00;
    } else if (size < 0x1p-14f) {
      // Floats next to 0.5 are 2^-24 apart, as subnormal halves are: the addition rounds.
      bits = bit_cast<uint32_t>(size + 0.5f) - bit_cast<uint32_t>(0.5f);
    } else {
      bits = (word - (112u << 23) + 0xfff + (word >> 13 & 1)) >> 13;
    }
    bits |= bit_cast<uint32_t>(x) >> 16 & 0x8000;
#endif
  }
  RK_INLINE operator float() const {
#ifdef __CUDA_ARCH__
    return __half2float(__ushort_as_half(bits));
#else
    const uint32_t size = bits & 0x7fff;
    const uint32_t rebias = size >= 0x7c00 ? 224 : 112;
    const float x = size < 0x400 ? size * 0x1p-24f : bit_cast<float>((size << 13) + (rebias << 23));
    return bits & 0x8000 ? -x : x;
#endif
  }
};

// Calls `visit` with a value of the C++ type that stores a float or a mask of this dtype.
template <class Visit>
RK_KERNEL auto with_storage(Dtype dtype, Visit visit) {
  if (dtype == Dtype::f32) return visit(float{});
  if (dtype == Dtype::bf16) return visit(BFloat16{});
  if (dtype == Dtype::f16) return visit(Float16{});
  if (dtype == Dtype::u8) return visit(uint8_t{});
  return visit(double{});
}

// The same for class indices.
template <class Visit>
RK_KERNEL auto with_index_storage(Dtype dtype, Visit visit) {
  if (dtype == Dtype::i64) return visit(int64_t{});
  if (dtype == Dtype::i32) return visit(int32_t{});
  return visit(uint8_t{});
}

}  // namespace rk
