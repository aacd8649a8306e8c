// One SIMD register of floats or doubles, with the functions that the ops call.
#pragma once

#include <utility>

#include "cpu/isa.h"

namespace rk::RK_ISA {

template <class Real>
struct Pack {
  static constexpr int kLanes = kVectorBytes / sizeof(Real);
  using Integer = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;
  using Mask = Vector<Integer>;
  using Unaligned = typename VectorOf<Real, kLanes>::Unaligned;

  Vector<Real> v;

  Pack() = default;
  RK_INLINE Pack(Vector<Real> lanes) : v(lanes) {}
  RK_INLINE Pack(Real x) : v(x - Vector<Real>{}) {}

  // Lanes from `count` on are 0, and their memory is not touched.
  static RK_INLINE Pack load(const Real* from, int count) {
    if (count == kLanes) return Vector<Real>(*reinterpret_cast<const Unaligned*>(from));
    return Vector<Real>(load_words(from, count * (sizeof(Real) / 4)));
  }
  RK_INLINE void store(Real* to, int count) const {
    if (count == kLanes) {
      *reinterpret_cast<Unaligned*>(to) = v;
    } else {
      store_words(to, Words(v), count * (sizeof(Real) / 4));
    }
  }

  friend RK_INLINE Pack operator+(Pack a, Pack b) { return a.v + b.v; }
  friend RK_INLINE Pack operator-(Pack a, Pack b) { return a.v - b.v; }
  friend RK_INLINE Pack operator*(Pack a, Pack b) { return a.v * b.v; }
  friend RK_INLINE Pack operator/(Pack a, Pack b) { return a.v / b.v; }
  friend RK_INLINE Pack operator-(Pack a) { return -a.v; }
  friend RK_INLINE void operator+=(Pack& a, Pack b) { a.v += b.v; }
  friend RK_INLINE void operator-=(Pack& a, Pack b) { a.v -= b.v; }
  friend RK_INLINE Mask operator<(Pack a, Pack b) { return a.v < b.v; }
  friend RK_INLINE Mask operator>(Pack a, Pack b) { return a.v > b.v; }
  friend RK_INLINE Mask operator==(Pack a, Pack b) { return a.v == b.v; }
  friend RK_INLINE Pack select(Mask mask, Pack yes, Pack no) { return mask ? yes.v : no.v; }
  friend RK_INLINE Pack max(Pack a, Pack b) { return larger(a.v, b.v); }
  friend RK_INLINE Pack min(Pack a, Pack b) { return smaller(a.v, b.v); }
  friend RK_INLINE Pack abs(Pack a) { return Vector<Real>(Mask(a.v) & ~Mask(Pack(Real(-0.0)).v)); }
  friend RK_INLINE Pack sqrt(Pack a) { return root(a.v); }
};

template <class Real>
struct Format {
  static constexpr bool kSingle = sizeof(Real) == 4;
  static constexpr int kMantissa = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  // Adding this leaves a number's nearest integer in the low bits of the sum.
  static constexpr Real kRounder = kSingle ? 0x1.8p23 : 0x1.8p52;
  // ln 2 in two parts; a whole exponent times the first is exact.
  static constexpr Real kLn2High = kSingle ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  static constexpr Real kLn2Low = kSingle ? 1.4286068203094173e-6 : 1.9082149292705877e-10;
  using Bits = Vector<std::conditional_t<kSingle, uint32_t, uint64_t>>;
};

// For x <= 0, which is all that a softmax needs. Results that would be subnormal are 0.
template <class Real>
RK_INLINE Pack<Real> exp(Pack<Real> x) {
  using F = Format<Real>;
  const Pack<Real> shifted = x * Real(1.4426950408889634) + (F::kRounder + F::kBias);
  const Pack<Real> n = shifted - (F::kRounder + F::kBias);
  const Pack<Real> r = x - n * F::kLn2High - n * F::kLn2Low;
  Pack<Real> series;
  if constexpr (F::kSingle) {
    // A minimax fit on |r| <= ln(2) / 2, with a relative error of 3.1e-9.
    series = ((r * 0.00138146018f + 0.00836871522f) * r + 0.0416683879f) * r + 0.166665206f;
    series = ((series * r + 0.499999934f) * r + 1.f) * r + 1.f;
  } else {
    double coefficient = 1 / 6227020800.0;  // Taylor's series from 1 / 13! down.
    series = coefficient;
    RK_UNROLL
    for (int k = 13; k > 2; --k) series = series * r + (coefficient *= k);
    series = (series * r + 1.0) * r + 1.0;
  }
  const Pack<Real> power = Vector<Real>(typename F::Bits(shifted.v) << F::kMantissa);
  return select(x < Real(F::kSingle ? -87 : -708), Pack<Real>(Real(0)), series * power);
}

// For normal positive numbers, 0 and NaN.
template <class Real>
RK_INLINE Pack<Real> log(Pack<Real> x) {
  using F = Format<Real>;
  using Bits = typename F::Bits;
  const auto bits_of = [](Real value) { return Bits(Pack<Real>(value).v); };
  // x = m 2^n with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
  const Bits biased = (Bits(x.v) + (bits_of(1) - bits_of(0.7071067811865476))) >> F::kMantissa;
  const Pack<Real> m = Vector<Real>(Bits(x.v) - (biased << F::kMantissa) + bits_of(1));
  const Pack<Real> n =
      Pack<Real>(Vector<Real>(biased + bits_of(F::kRounder))) - (F::kRounder + F::kBias);
  const Pack<Real> s = (m - Real(1)) / (m + Real(1)), square = s * s;
  constexpr int kLast = F::kSingle ? 9 : 21;
  Pack<Real> series = Real(2.0 / kLast);
  RK_UNROLL
  for (int k = kLast - 2; k > 0; k -= 2) series = series * square + Real(2.0 / k);
  const Pack<Real> result = n * F::kLn2High + (series * s + n * F::kLn2Low);
  return select(x > Real(0), result, x - Limits<Real>::infinity);
}

// A register of floats, widened.
struct WideFloats {
  Pack<double> low, high;

  WideFloats() = default;
  RK_INLINE WideFloats(double x) : low(x), high(x) {}
  RK_INLINE WideFloats(Pack<double> low, Pack<double> high) : low(low), high(high) {}

  using W = const WideFloats&;
  friend RK_INLINE WideFloats operator+(W a, W b) { return {a.low + b.low, a.high + b.high}; }
  friend RK_INLINE WideFloats operator-(W a, W b) { return {a.low - b.low, a.high - b.high}; }
  friend RK_INLINE WideFloats operator*(W a, W b) { return {a.low * b.low, a.high * b.high}; }
  friend RK_INLINE WideFloats operator/(W a, W b) { return {a.low / b.low, a.high / b.high}; }
  friend RK_INLINE WideFloats operator-(W a) { return {-a.low, -a.high}; }
  friend RK_INLINE void operator+=(WideFloats& a, W b) { a = a + b; }
  friend RK_INLINE WideFloats max(W a, W b) { return {max(a.low, b.low), max(a.high, b.high)}; }
  friend RK_INLINE WideFloats sqrt(W a) { return {sqrt(a.low), sqrt(a.high)}; }
};

RK_INLINE WideFloats widen(Pack<float> x) { return {to_doubles(x.v, 0), to_doubles(x.v, 1)}; }
RK_INLINE Pack<double> widen(Pack<double> x) { return x; }
RK_INLINE Pack<float> narrowed(const WideFloats& x) { return to_floats(x.low.v, x.high.v); }
RK_INLINE Pack<double> narrowed(Pack<double> x) { return x; }

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, class V, size_t... Lane>
RK_INLINE V shuffle(V a, V b, std::index_sequence<Lane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(Lane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){Pattern::source(Lane)...});
#endif
}

template <class Pattern, class Real>
RK_INLINE Pack<Real> shuffle(Pack<Real> a, Pack<Real> b) {
  return shuffle<Pattern>(a.v, b.v, std::make_index_sequence<Pack<Real>::kLanes>());
}

template <int Distance>
struct Swap {
  static constexpr int source(int lane) { return lane ^ Distance; }
};

template <int First>
struct Interleave {
  static constexpr int source(int lane) { return First + lane / 2 + lane % 2 * kFloatLanes; }
};

// Combines the lanes in a fixed tree.
template <class Real, class Combine, int Distance = Pack<Real>::kLanes / 2>
RK_INLINE Real fold(Pack<Real> x, Combine combine) {
  if constexpr (Distance == 0) {
    return x.v[0];
  } else {
    return fold<Real, Combine, Distance / 2>(combine(x, shuffle<Swap<Distance>>(x, x)), combine);
  }
}

using Square = Values<Pack<float>, kFloatLanes>;

RK_INLINE void transpose(Square& rows) {
  constexpr int kHalf = kFloatLanes / 2;
  RK_UNROLL
  for (int round = 1; round < kFloatLanes; round *= 2) {
    const Square old = rows;
    RK_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      rows[2 * i] = shuffle<Interleave<0>>(old[i], old[i + kHalf]);
      rows[2 * i + 1] = shuffle<Interleave<kHalf>>(old[i], old[i + kHalf]);
    }
  }
}

}  // namespace rk::RK_ISA
