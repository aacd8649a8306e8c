// One step of APGD: keeps the best iterate and its gradient, reviews the step size, moves with
// momentum and projects twice. Neither intermediate point is stored.
#pragma once

#include "ops/keep_best.h"
#include "ops/region.h"

namespace rk {

struct ApgdStep : Tracking {
  enum Slot { kStepSize, kLastValue, kReviewedValue, kRises, kWasHalved, kSlots };

  Operand clean, gradient, previous, best_gradient;
  Region region;
  PerSample eps, progress[kSlots], next_progress[kSlots];
  int64_t interval = 0;  // The steps since the last review, if this step has one.
  bool is_first = false, is_l2 = false;

  RK_INLINE int passes() const { return is_l2 ? 4 : 1; }
  RK_INLINE Values<const Operand*, 9> operands() const {
    return {&adversarial,   &best,         &clean,        &gradient,   &previous,
            &best_gradient, &region.lower, &region.upper, &region.mask};
  }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto standing = rank(g);
    const Real now = g.get(value), radius = g.get(eps), reviewed = g.get(progress[kReviewedValue]);
    g.require(radius >= 0);
    const Real rises = g.get(progress[kRises]) + (!is_first && now > g.get(progress[kLastValue]));
    const bool was_halved = g.get(progress[kWasHalved]) != 0;
    const bool halves = interval && ((!was_halved && standing.best_value <= reviewed) ||
                                     rises <= Real(0.75) * Real(interval));
    const Real step_size = g.get(progress[kStepSize]) * Real(halves ? 0.5 : 1);
    if (g.is_first_chunk()) {
      g.put(next_progress[kStepSize], step_size);
      g.put(next_progress[kLastValue], now);
      g.put(next_progress[kReviewedValue], is_first || interval ? standing.best_value : reviewed);
      g.put(next_progress[kRises], interval ? Real(0) : rises);
      g.put(next_progress[kWasHalved], Real(interval ? halves : was_halved));
    }

    const auto x_adv = g.read(adversarial), kept = g.write(best);
    if (!standing.running) {
      if (standing.improved) g.finish(span(), [&](auto at) { at.store(kept, at.load(x_adv)); });
      return;
    }
    const bool goes_back = halves && !standing.improved;
    const auto start = g.read(goes_back ? best : adversarial), x = g.read(clean);
    const auto slope = g.read(goes_back ? best_gradient : gradient), before = g.read(previous);
    const RegionRows<G> rows(g, region);
    const Real momentum = is_first ? 0 : 0.25;

    Real scale = 1, rate = 0, first_shrink = 1, second_shrink = 1;
    const auto direction = [&](auto at) {
      return finite<Real>(rows.allow(at, at.load(slope))) * scale;
    };
    const auto project = [&](auto at, const Pack& point, Real shrink) {
      const Pack centre = at.load(x);
      if (!is_l2) return rows.clip(at, clamp(point, centre - radius, centre + radius));
      return rows.clip(at, shrink < 1 ? centre + (point - centre) * shrink : point);
    };
    // In differences, so that a feature that has not moved keeps its exact value.
    const auto with_momentum = [&](auto at) {
      const Pack here = at.load(start);
      const Pack ascent = is_l2 ? direction(at) * rate : sign<Real>(direction(at)) * step_size;
      const Pack moved = project(at, here + ascent, first_shrink);
      return moved + ((here - moved) + (here - at.load(before))) * momentum;
    };

    if (is_l2) {
      Values<Real, 3> sums;
      const auto measure_step = [&](auto at, auto& sums) {
        const Pack v = direction(at), d = at.load(start) - at.load(x);
        sums[0] += v * v;
        sums[1] += v * d;
        sums[2] += d * d;
      };
      if (!scaled_pass(g, span(), scale, sums, measure_step)) return;
      rate = sums[0] == 0 ? 0 : step_size / sqrt(sums[0]);
      const Real squares = sums[2] + (sums[0] == 0 ? 0 : step_size * step_size);
      const Real length = sqrt(max(squares + 2 * rate * sums[1], Real(0)));
      if (length > radius) first_shrink = radius / length;

      Values<Real, 1> square;
      const auto measure_point = [&](auto at, auto& sums) {
        const Pack d = at.within(with_momentum(at) - at.load(x), Real(0));
        sums[0] += d * d;
      };
      if (!g.pass(span(), square, measure_point)) return;
      const Real outer = sqrt(square[0] * (1 + 4 * Limits<Real>::epsilon));
      if (outer > radius) second_shrink = radius / outer;
    }

    const auto kept_slope = g.write(best_gradient);
    g.finish(span(), [&](auto at) {
      const Pack here = at.load(start), next = project(at, with_momentum(at), second_shrink);
      if (standing.improved) {
        at.store(kept, here);
        at.store(kept_slope, at.load(slope));
      }
      at.store(before, here);
      at.store(x_adv, next);
    });
  }
};

}  // namespace rk
