// One query of Square: keeps the last candidate if it was accepted, and makes the next one from the
// best point. Neither the perturbation nor a copy of the window is stored.
#pragma once

#include "ops/region.h"
#include "ops/softmax.h"

namespace rk {

struct SquareStep : Op {
  Operand adversarial, clean, best;
  Operand pattern;  // 0 outside the window.
  Operand donor;    // For L2: not 0 where the perturbation gives up its share of the budget.
  Region region;
  PerSample accepted, eps, changed;
  int channels = 1;
  int64_t pixels = 0;

  RK_INLINE int64_t span() const { return pixels; }
  RK_INLINE Values<const Operand*, 8> operands() const {
    return {&adversarial, &clean,        &best,         &pattern,
            &donor,       &region.lower, &region.upper, &region.mask};
  }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const bool is_accepted = g.get(accepted) != 0, is_l2 = donor.data;
    const Real radius = g.get(eps), tiny = 1e-12;
    g.require(radius >= 0);
    const auto starts = g.read(is_accepted ? adversarial : best), cleans = g.read(clean);
    const Pack zero = Real(0);

    Real unused = radius * radius, distance = 0;
    for (int c = 0; is_l2 && c < channels; ++c) {
      const auto start = starts.from(c * pixels), x = cleans.from(c * pixels);
      unused -= sum_of(g, pixels, [&](auto at) {
        const Pack shift = at.load(start) - at.load(x);
        return shift * shift;
      });
    }
    for (int c = 0; c < channels; ++c) {
      const int64_t first = c * pixels;
      const auto start = starts.from(first), x = cleans.from(first);
      const auto shape = g.read(pattern).from(first), gives = g.read(donor).from(is_l2 ? first : 0);
      const RegionRows<G> rows(g, region, first);
      const auto shift = [&](auto at) { return at.load(start) - at.load(x); };

      // The window's new perturbation is (keep shift + pattern) scale.
      Real keep = 0, scale = radius;
      const auto bump = [&](auto at) {
        return select(at.load(shape) == zero, zero,
                      rows.allow(at, shift(at) * keep + at.load(shape)));
      };
      if (is_l2) {
        const auto held = g.template sums<2>(pixels, [&](auto at, auto& sums) {
          const Pack square = shift(at) * shift(at);
          const auto is_outside = at.load(shape) == zero;
          sums[0] += select(is_outside, zero, square);
          sums[1] += select(is_outside, select(at.load(gives) == zero, zero, square), zero);
        });
        keep = 1 / (sqrt(held[0]) + tiny);
        const Real length = sqrt(sum_of(g, pixels, [&](auto at) { return bump(at) * bump(at); }));
        scale = sqrt(held[0] + held[1] + max(unused, Real(0)) / channels) / (length + tiny);
      }

      const auto kept = g.write(best).from(first), out = g.write(adversarial).from(first);
      distance += sum_of(g, pixels, [&](auto at) {
        const Pack old = at.load(start), centre = at.load(x);
        const Pack outside = is_l2 ? select(at.load(gives) == zero, old, centre) : old;
        const Pack next =
            select(at.load(shape) == zero, outside, rows.clip(at, centre + bump(at) * scale));
        if (is_accepted) at.store(kept, old);
        at.store(out, next);
        return abs(next - old);
      });
    }
    g.put(changed, Real(is_l2 || distance != 0));
  }
};

}  // namespace rk
