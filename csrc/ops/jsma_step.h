// Moves the two most salient unused features by theta. Neither the table of pairs nor the set of
// unused features is stored: a feature is unused while it equals the clean input.
#pragma once

#include "ops/ranking.h"
#include "ops/region.h"

namespace rk {

struct JsmaStep : Op {
  Operand adversarial, clean, gradient;
  Region region;
  PerSample moved;
  double theta = 1;

  RK_INLINE int64_t span() const { return adversarial.width; }
  RK_INLINE Values<const Operand*, 6> operands() const {
    return {&adversarial, &clean, &gradient, &region.lower, &region.upper, &region.mask};
  }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto x_adv = g.read(adversarial), x = g.read(clean), grad = g.read(gradient);
    const RegionRows<G> rows(g, region);
    const Real shift = theta, direction = theta > 0 ? 1 : -1;
    const Pack zero = Real(0);
    const auto shifted = [&](auto at) { return rows.clip(at, at.load(x) + shift); };
    const auto saliency = [&](auto at) {
      const Pack point = at.load(x_adv), slope = rows.allow(at, at.load(grad)) * direction;
      return select(point == at.load(x), select(shifted(at) == point, zero, slope), zero);
    };

    const Leader<G> first(g, span(), 0, saliency);
    const Leader<G> second(g, span(), 0,
                           [&](auto at) { return first.choose(at, zero, saliency(at)); });
    g.put(moved, Real(first.value > 0));
    g.each(span(), [&](auto at) {
      const Pack next = shifted(at);
      at.store(x_adv, first.choose(at, next, second.choose(at, next, at.load(x_adv))));
    });
  }
};

}  // namespace rk
