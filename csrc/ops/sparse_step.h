// One attack step in L1 or in L0, with the exact projection onto the part of the ball that lies
// within the bounds. Nothing is sorted.
#pragma once

#include "ops/cut.h"
#include "ops/ranking.h"
#include "ops/region.h"

namespace rk {

struct SparseStep : Op {
  static constexpr int kCost = 8;

  Operand adversarial, clean, gradient;
  Region region;
  PerSample step_size, eps;

  RK_INLINE Values<const Operand*, 6> operands() const {
    return {&adversarial, &clean, &gradient, &region.lower, &region.upper, &region.mask};
  }

 protected:
  // Finite, and 0 for a NaN and wherever the mask forbids change.
  template <class G, class At>
  static RK_KERNEL auto slope_at(const At& at, const RegionRows<G>& rows,
                                 const typename G::Row& slopes) {
    using Real = typename G::Real;
    const typename G::Pack slope = finite<Real>(rows.allow(at, at.load(slopes)));
    return select(slope == slope, slope, typename G::Pack(Real(0)));
  }
};

struct L1Step : SparseStep {
  static constexpr int kNewtonRounds = 16, kMostRounds = 96;

  PerSample stride;

  RK_INLINE int64_t span() const { return adversarial.width; }
  RK_INLINE Scratch scratch() const { return {0, 0, 2}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    g.require(g.get(eps) >= 0 && g.get(step_size) >= 0 && g.get(stride) >= 0);
    const RegionRows<G> rows(g, region);
    const auto memo = g.memo(2, span());
    if (g.get(step_size) > 0) ascend(g, rows, memo);
    project(g, rows, memo);
  }

 private:
  // The steepest features move by one stride each. Only what the bounds let through is charged.
  template <class G>
  RK_KERNEL void ascend(G& g, const RegionRows<G>& rows, const typename G::Memo& memo) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto x_adv = g.read(adversarial), slopes = g.read(gradient);
    const Real budget = finite<Real>(g.get(step_size));
    const Pack zero = Real(0), push = min(g.get(stride), budget);
    const auto score_at = [&](auto at) { return abs(slope_at(at, rows, slopes)); };
    const auto cost_at = [&](auto at) {
      const Pack point = at.load(x_adv);
      const auto rises = at.load(slopes) > Real(0);
      return clamp(select(rises, rows.upper(at) - point, point - rows.lower(at)), zero, push);
    };
    g.memorise(memo, 0, span(), score_at);
    g.memorise(memo, 1, span(), cost_at);
    const auto score = [&](auto at) { return at.recall(memo, 0, [&] { return score_at(at); }); };
    const auto cost = [&](auto at) { return at.recall(memo, 1, [&] { return cost_at(at); }); };

    const Cut<G> cut(g, span(), budget, score, cost);
    const Real tied = g.template sums<1>(span(), [&](auto at, auto& sums) {
      sums[0] += select(score(at) == cut.level, cost(at), zero);
    })[0];
    const Real share = cut.level > 0 && tied > 0 ? min((budget - cut.spent) / tied, Real(1)) : 0;
    g.each(span(), [&](auto at) {
      const Pack partial = select(score(at) == cut.level, cost(at) * share, zero);
      const Pack move = select(score(at) > cut.level, push, partial);
      at.store(x_adv, at.load(x_adv) + select(at.load(slopes) > Real(0), move, -move));
    });
  }

  // Each change shrinks by the least common amount that brings the clipped changes into the ball.
  template <class G>
  RK_KERNEL void project(G& g, const RegionRows<G>& rows, const typename G::Memo& memo) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    constexpr Real rounding = 4 * Limits<Real>::epsilon;
    const auto x_adv = g.read(adversarial), x = g.read(clean);
    const Real radius = g.get(eps);
    const Pack zero = Real(0);
    const auto shift = [&](auto at) { return rows.allow(at, at.load(x_adv) - at.load(x)); };
    const auto size_at = [&](auto at) { return finite<Real>(abs(shift(at))); };
    const auto room_at = [&](auto at) {
      const Pack centre = at.load(x);
      return max(select(shift(at) > Real(0), rows.upper(at) - centre, centre - rows.lower(at)),
                 zero);
    };
    g.memorise(memo, 0, span(), size_at);
    g.memorise(memo, 1, span(), room_at);
    const auto size = [&](auto at) { return at.recall(memo, 0, [&] { return size_at(at); }); };
    const auto room = [&](auto at) { return at.recall(memo, 1, [&] { return room_at(at); }); };
    Pack sizes = zero;
    g.each(span(), [&](auto at) { sizes = max(sizes, size(at)); });

    // The length is piecewise linear in the amount, but neither convex nor concave. So Newton's
    // method gets a bracket, whose low end is always a valid result once it is scaled down.
    Real low = 0, high = g.peak(sizes), amount = 0, length = 0;
    for (int round = 0; round < kMostRounds; ++round) {
      const auto totals = g.template sums<2>(span(), [&](auto at, auto& sums) {
        const Pack left = size(at) - amount, limit = room(at);
        sums[0] += clamp(left, zero, limit);
        sums[1] += select(left > limit, zero, select(left > zero, Pack(Real(1)), zero));
      });
      const Real excess = totals[0] - radius;
      const bool is_done =
          !(excess > rounding * radius) && (round == 0 || !(excess < -rounding * radius));
      if (is_done || excess > 0) {
        low = amount;
        length = totals[0];
      } else {
        high = amount;
      }
      if (is_done || high - low <= rounding * high) break;
      // At least a rounding error long, so that the other end of the bracket closes in too.
      const Real least = Real(0.5) * rounding * amount, jump = excess / totals[1];
      const Real guess = amount + (abs(jump) > least ? jump : excess > 0 ? least : -least);
      const bool is_sound = round < kNewtonRounds && guess > low && guess < high;
      amount = is_sound ? guess : low + (high - low) / 2;
    }

    const bool is_inside = low == 0 && length <= radius;
    const Real shrink = length > radius ? radius / length : 1;
    g.each(span(), [&](auto at) {
      const Pack centre = at.load(x), kept = clamp(size(at) - low, zero, room(at)) * shrink;
      const Pack next = is_inside ? rows.allow(at, at.load(x_adv), centre)
                                  : centre + select(shift(at) > Real(0), kept, -kept);
      at.store(x_adv, rows.clip(at, next));
    });
  }
};

// A row is `channels` runs of `pixels` features, and a pixel counts once however many change.
struct L0Step : SparseStep {
  int channels = 1;
  int64_t pixels = 0;

  RK_INLINE int64_t span() const { return pixels; }
  RK_INLINE Scratch scratch() const { return {0, 0, 1}; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const Real budget = g.get(eps), length = g.get(step_size);
    g.require(budget >= 0 && length >= 0);
    const auto points = g.read(adversarial), centres = g.read(clean), slopes = g.read(gradient);
    const Pack zero = Real(0), one = Real(1);
    // Everything is measured in each feature's range, if it has one.
    const auto unit = [&](auto at, const RegionRows<G>& rows) {
      const Pack range = rows.upper(at) - rows.lower(at);
      return select(range > zero, select(range < Limits<Real>::infinity, range, one), one);
    };
    const auto each_feature = [&](auto visit) {
      for (int c = 0; c < channels; ++c) {
        const RegionRows<G> rows(g, region, c * pixels);
        g.each(pixels, [&](auto at) { visit(at, rows, c * pixels); });
      }
    };
    const auto slope = [&](auto at, const RegionRows<G>& rows, int64_t first) {
      return finite<Real>(slope_at(at, rows, slopes.from(first)) * unit(at, rows));
    };

    Pack tops = zero;
    each_feature([&](auto at, const auto& rows, int64_t first) {
      tops = max(tops, abs(slope(at, rows, first)));
    });
    const Real inverse_top = 1 / max(g.peak(tops), Limits<Real>::tiny);
    each_feature([&](auto at, const auto& rows, int64_t first) {
      const Pack move = slope(at, rows, first) * inverse_top * length * unit(at, rows);
      const Pack centre = at.load(centres.from(first));
      at.store(points.from(first), rows.allow(at, at.load(points.from(first)) + move, centre));
    });

    // How much nearer a pixel comes to the moved point by changing, in squared distance.
    const auto gain_at = [&](auto at) {
      Pack sum = zero;
      RK_NO_UNROLL
      for (int c = 0; c < channels; ++c) {
        const RegionRows<G> rows(g, region, c * pixels);
        const Pack point = at.load(points.from(c * pixels)), inverse = one / unit(at, rows);
        const Pack centre = at.load(centres.from(c * pixels)), clipped = rows.clip(at, point);
        const Pack kept = clipped - centre, lost = point - clipped;
        sum += kept * inverse * ((kept + lost * Real(2)) * inverse);
      }
      return at.within(finite<Real>(max(zero, sum)), Real(0));
    };
    const auto memo = g.memo(1, pixels);
    g.memorise(memo, 0, pixels, gain_at);
    const auto gain = [&](auto at) { return at.recall(memo, 0, [&] { return gain_at(at); }); };
    const auto count = [&](auto) { return one; };
    const Cut<G> cut(g, pixels, budget, gain, count);

    // Of the pixels that tie, the first take what is left.
    const auto place = [&](auto at) {
      const Pack countdown = at.within(Pack(Real(pixels)) - at.position(), Real(0));
      return select(gain(at) == cut.level, countdown, zero);
    };
    Real last_place = Limits<Real>::infinity;
    if (cut.level > 0 && budget - cut.spent >= 1) {
      last_place = Cut<G>(g, pixels, budget - cut.spent, place, count).level;
    }
    g.each(pixels, [&](auto at) {
      const auto is_kept = select(gain(at) > cut.level, one, place(at) - last_place) > zero;
      RK_NO_UNROLL
      for (int c = 0; c < channels; ++c) {
        const RegionRows<G> rows(g, region, c * pixels);
        const auto row = points.from(c * pixels);
        at.store(row,
                 select(is_kept, rows.clip(at, at.load(row)), at.load(centres.from(c * pixels))));
      }
    });
  }
};

}  // namespace rk
