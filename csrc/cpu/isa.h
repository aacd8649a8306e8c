// The few operations that the compiler's generic vector types do badly. This file and those that
// include it are built once per instruction set, each time in the namespace rk::RK_ISA.
#pragma once

#include "core/scalar.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace rk::RK_ISA {

#if defined(__AVX512F__)
constexpr int kVectorBytes = 64;
#define RK_INTRINSIC(name) _mm512_##name
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32;
#define RK_INTRINSIC(name) _mm256_##name
#else
constexpr int kVectorBytes = 16;
#endif

template <class T, int Lanes>
struct VectorOf {
  typedef T Type __attribute__((vector_size(Lanes * sizeof(T))));
  typedef Type Unaligned __attribute__((aligned(sizeof(T))));
};

template <class T, int Lanes = kVectorBytes / sizeof(T)>
using Vector = typename VectorOf<T, Lanes>::Type;

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Words = Vector<int32_t>;
using Shorts = Vector<uint16_t, kVectorBytes / 4>;
constexpr int kFloatLanes = kVectorBytes / 4;

template <class V>
RK_INLINE V lane_numbers() {
  V numbers{};
  RK_UNROLL
  for (unsigned i = 0; i < sizeof(V) / sizeof(numbers[0]); ++i) numbers[i] = i;
  return numbers;
}

#ifdef RK_INTRINSIC

// The instructions return their second operand when either is a NaN.
RK_INLINE Floats larger(Floats a, Floats b) { return RK_INTRINSIC(max_ps)(b, a); }
RK_INLINE Doubles larger(Doubles a, Doubles b) { return RK_INTRINSIC(max_pd)(b, a); }
RK_INLINE Floats smaller(Floats a, Floats b) { return RK_INTRINSIC(min_ps)(b, a); }
RK_INLINE Doubles smaller(Doubles a, Doubles b) { return RK_INTRINSIC(min_pd)(b, a); }
RK_INLINE Floats root(Floats x) { return RK_INTRINSIC(sqrt_ps)(x); }
RK_INLINE Doubles root(Doubles x) { return RK_INTRINSIC(sqrt_pd)(x); }

using HalfOfFloats = Vector<float, kFloatLanes / 2>;
using Packed = Vector<long long, kVectorBytes / 16>;

RK_INLINE Doubles to_doubles(Floats x, int half) {
  return RK_INTRINSIC(cvtps_pd)(bit_cast<Values<HalfOfFloats, 2>>(x)[half]);
}
RK_INLINE Floats from_float16(Shorts x) { return RK_INTRINSIC(cvtph_ps)(Packed(x)); }
RK_INLINE Shorts to_float16(Floats x) { return Shorts(RK_INTRINSIC(cvtps_ph)(x, 0)); }

#ifdef __AVX512F__
RK_INLINE Floats to_floats(Doubles low, Doubles high) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}
RK_INLINE bool any_lane(Words mask) { return _mm512_movepi32_mask(__m512i(mask)); }
RK_INLINE Words extend(Shorts x) { return Words(_mm512_cvtepu16_epi32(Packed(x))); }
RK_INLINE Words load_words(const void* from, int count) {
  return Words(_mm512_maskz_loadu_ps((1u << count) - 1, from));
}
RK_INLINE void store_words(void* to, Words x, int count) {
  _mm512_mask_storeu_ps(to, (1u << count) - 1, Floats(x));
}
#else
RK_INLINE Floats to_floats(Doubles low, Doubles high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}
RK_INLINE bool any_lane(Words mask) { return _mm256_movemask_ps(Floats(mask)); }
RK_INLINE Words extend(Shorts x) { return Words(_mm256_cvtepu16_epi32(Packed(x))); }
RK_INLINE Words load_words(const void* from, int count) {
  const auto wanted = __m256i(lane_numbers<Words>() < count);
  return Words(_mm256_maskload_ps(static_cast<const float*>(from), wanted));
}
RK_INLINE void store_words(void* to, Words x, int count) {
  _mm256_maskstore_ps(static_cast<float*>(to), __m256i(lane_numbers<Words>() < count), Floats(x));
}
#endif

#else

template <class V>
RK_INLINE V larger(V a, V b) {
  return a < b ? b : a;
}
template <class V>
RK_INLINE V smaller(V a, V b) {
  return b < a ? b : a;
}
template <class V>
RK_INLINE V root(V x) {
  for (unsigned i = 0; i < sizeof(V) / sizeof(x[0]); ++i) x[i] = rk::sqrt(x[i]);
  return x;
}
RK_INLINE Doubles to_doubles(Floats x, int half) { return Doubles{x[2 * half], x[2 * half + 1]}; }
RK_INLINE Floats to_floats(Doubles low, Doubles high) {
  return Floats{float(low[0]), float(low[1]), float(high[0]), float(high[1])};
}
RK_INLINE Floats from_float16(Shorts x) {
  Floats out{};
  for (int i = 0; i < kFloatLanes; ++i) out[i] = bit_cast<Float16>(uint16_t{x[i]});
  return out;
}
RK_INLINE Shorts to_float16(Floats x) {
  Shorts out{};
  for (int i = 0; i < kFloatLanes; ++i) out[i] = Float16(x[i]).bits;
  return out;
}
RK_INLINE bool any_lane(Words mask) { return mask[0] | mask[1] | mask[2] | mask[3]; }
RK_INLINE Words extend(Shorts x) { return __builtin_convertvector(x, Words); }
RK_INLINE Words load_words(const void* from, int count) {
  Words out{};
  __builtin_memcpy(&out, from, 4 * count);
  return out;
}
RK_INLINE void store_words(void* to, Words x, int count) { __builtin_memcpy(to, &x, 4 * count); }

#endif

RK_INLINE Floats from_bfloat16(Shorts x) { return Floats(Vector<uint32_t>(extend(x)) << 16); }

RK_INLINE Vector<uint32_t> bfloat16_bits(Floats x) {
  const auto word = Vector<uint32_t>(x);
  return x == x ? (word + 0x7fff + (word >> 16 & 1)) >> 16 : 0x7fc0;
}

RK_INLINE Shorts to_bfloat16(Floats x) { return __builtin_convertvector(bfloat16_bits(x), Shorts); }

}  // namespace rk::RK_ISA
