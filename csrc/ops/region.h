// Where an adversarial example may lie, and sums that survive any size of gradient.
#pragma once

#include "core/scalar.h"

namespace rk {

// Bounds and a mask. A side of the bounds is a number unless it has an operand.
struct Region {
  Operand lower, upper, mask;
  double lower_value = -Limits<double>::infinity, upper_value = Limits<double>::infinity;
};

template <class G>
class RegionRows {
  using Real = typename G::Real;
  using Pack = typename G::Pack;

  const typename G::Row lower_row, upper_row, mask_row;
  const Real lower_value, upper_value;
  const bool has_lower, has_upper, has_mask;

 public:
  // Its rows start at feature `first`.
  RK_KERNEL RegionRows(G& g, const Region& region, int64_t first = 0)
      : lower_row(g.read(region.lower).from(region.lower.data ? first : 0)),
        upper_row(g.read(region.upper).from(region.upper.data ? first : 0)),
        mask_row(g.read(region.mask).from(region.mask.data ? first : 0)),
        lower_value(region.lower_value),
        upper_value(region.upper_value),
        has_lower(region.lower.data),
        has_upper(region.upper.data),
        has_mask(region.mask.data) {}

  template <class At>
  RK_KERNEL Pack lower(const At& at) const {
    return has_lower ? at.load(lower_row) : Pack(lower_value);
  }

  template <class At>
  RK_KERNEL Pack upper(const At& at) const {
    return has_upper ? at.load(upper_row) : Pack(upper_value);
  }

  template <class At>
  RK_KERNEL Pack clip(const At& at, const Pack& value) const {
    return clamp(value, lower(at), upper(at));
  }

  // `value` where the mask allows change, and `frozen` elsewhere.
  template <class At>
  RK_KERNEL Pack allow(const At& at, const Pack& value, const Pack& frozen = Real(0)) const {
    return has_mask ? select(at.load(mask_row) == Real(0), frozen, value) : value;
  }
};

// -1, 0 or 1. A NaN stays a NaN.
template <class Real, class Pack>
RK_KERNEL Pack sign(const Pack& x) {
  return select(x > Real(0), Pack(Real(1)), select(x < Real(0), Pack(Real(-1)), x));
}

// Treats an infinity as the largest number.
template <class Real, class Pack>
RK_KERNEL Pack finite(const Pack& x) {
  return clamp(x, Pack(-Limits<Real>::largest), Pack(Limits<Real>::largest));
}

// A pass whose sums[0] is a sum of |v * scale| or of its square. If that overflows or underflows at
// scale 1, a second pass takes it at a power of two where it cannot. Returns as Group::pass does.
template <int K, class G, class Real, class Add>
RK_KERNEL bool scaled_pass(G& g, int64_t width, Real& scale, Values<Real, K>& sums, Add add) {
  constexpr bool wide = sizeof(Real) == 8;
  constexpr Real too_small = wide ? 0x1p-800 : 0x1p-80, grow = wide ? 0x1p700 : 0x1p95;
  constexpr Real too_large = wide ? 0x1p900 : 0x1p100, shrink = wide ? 0x1p-600 : 0x1p-84;
  scale = 1;
  while (g.pass(width, sums, add)) {
    if (scale != 1 || !(sums[0] < too_small || sums[0] > too_large)) return true;
    scale = sums[0] < too_small ? grow : shrink;
  }
  return false;
}

// A value that `dtype` stores as the neighbour of `value` on the side of `anchor`, so that rounding
// to a half type cannot leave a ball around `anchor`.
template <class Real, class Pack>
RK_KERNEL Pack rounded_towards(Dtype dtype, const Pack& value, const Pack& anchor) {
  const bool brain = dtype == Dtype::bf16;
  const Real largest = brain ? 0x1.fep127 : 65504.0;
  const Pack nearest = round_to(dtype, clamp(value, Pack(-largest), Pack(largest)));
  // Between 0.53 and 1.07 units in the last place: it rounds to exactly one.
  const Pack unit = max(abs(nearest) * Real(brain ? 0x1.1p-8 : 0x1.1p-11),
                        Pack(Real(brain ? 0x1p-133 : 0x1p-24)));
  return select(value > anchor, select(nearest > value, nearest - unit, nearest),
                select(nearest < value, nearest + unit, nearest));
}

}  // namespace rk
