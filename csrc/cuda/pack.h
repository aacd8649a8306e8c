// The consecutive elements that one thread holds in registers: 16 bytes of its input, or just one.
#pragma once

#include "cuda/primitives.h"

namespace rk::cuda {

template <class T, int Lanes>
struct Pack {
  T v[Lanes];

  Pack() = default;
  RK_KERNEL Pack(T x) {
    RK_UNROLL
    for (int i = 0; i < Lanes; ++i) v[i] = x;
  }

  template <class Lane>
  static RK_KERNEL Pack of(Lane value_of) {
    Pack result;
    RK_UNROLL
    for (int i = 0; i < Lanes; ++i) result.v[i] = value_of(i);
    return result;
  }

  using P = const Pack&;
  using Mask = Pack<bool, Lanes>;
#define RK_LANEWISE(Result, signature, expression)        \
  friend RK_KERNEL Result signature {                     \
    return Result::of([&](int i) { return expression; }); \
  }
  RK_LANEWISE(Pack, operator+(P a, P b), a.v[i] + b.v[i])
  RK_LANEWISE(Pack, operator-(P a, P b), a.v[i] - b.v[i])
  RK_LANEWISE(Pack, operator*(P a, P b), a.v[i] * b.v[i])
  RK_LANEWISE(Pack, operator/(P a, P b), a.v[i] / b.v[i])
  RK_LANEWISE(Pack, operator-(P a), -a.v[i])
  RK_LANEWISE(Mask, operator<(P a, P b), a.v[i] < b.v[i])
  RK_LANEWISE(Mask, operator>(P a, P b), a.v[i] > b.v[i])
  RK_LANEWISE(Mask, operator==(P a, P b), a.v[i] == b.v[i])
  RK_LANEWISE(Pack, select(const Mask& mask, P yes, P no), mask.v[i] ? yes.v[i] : no.v[i])
  RK_LANEWISE(Pack, max(P a, P b), rk::max(a.v[i], b.v[i]))
  RK_LANEWISE(Pack, min(P a, P b), rk::min(a.v[i], b.v[i]))
  RK_LANEWISE(Pack, abs(P a), rk::abs(a.v[i]))
  RK_LANEWISE(Pack, sqrt(P a), rk::sqrt(a.v[i]))
  RK_LANEWISE(Pack, exp(P a), rk::exp(a.v[i]))
  RK_LANEWISE(Pack, log(P a), rk::log(a.v[i]))
#undef RK_LANEWISE
  friend RK_KERNEL void operator+=(Pack& a, P b) { a = a + b; }
  friend RK_KERNEL void operator-=(Pack& a, P b) { a = a - b; }
};

template <class To, class From, int Lanes>
RK_KERNEL Pack<To, Lanes> convert(const Pack<From, Lanes>& x) {
  return Pack<To, Lanes>::of([&](int i) { return To(x.v[i]); });
}

template <class Real, int Lanes>
RK_KERNEL Pack<double, Lanes> widen(const Pack<Real, Lanes>& x) {
  return convert<double>(x);
}

// The nearest value of a half type.
template <class Real, int Lanes>
RK_KERNEL Pack<Real, Lanes> round_to(Dtype dtype, const Pack<Real, Lanes>& x) {
  return dtype == Dtype::bf16 ? convert<Real>(convert<BFloat16>(x))
                              : convert<Real>(convert<Float16>(x));
}

}  // namespace rk::cuda
