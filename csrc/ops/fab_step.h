// One step of FAB. It projects the iterate and the clean input onto a linearised boundary, inside
// the bounds, and mixes the two. Nothing is sorted and neither projection is stored.
#pragma once

#include "ops/region.h"

namespace rk {

struct FabStep : Op {
  static constexpr int kCost = 8;
  static constexpr int kMostRefinements = 64;

  Operand adversarial, clean, normal;
  PerSample margin;
  Region region;
  bool is_linf = false;
  double overshoot = 0, most_bias = 0;

  RK_INLINE int64_t span() const { return adversarial.width; }
  RK_INLINE Values<const Operand*, 6> operands() const {
    return {&adversarial, &clean, &normal, &region.lower, &region.upper, &region.mask};
  }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const Values<typename G::Row, 2> points = {g.read(adversarial), g.read(clean)};
    const auto normals = g.read(normal);
    const RegionRows<G> rows(g, region);
    const Pack zero = Real(0);

    Real scale = 1;
    const auto weight = [&](auto at) {
      return finite<Real>(rows.allow(at, at.load(normals))) * scale;
    };
    Pack peaks = zero;
    g.each(span(), [&](auto at) { peaks = max(peaks, abs(weight(at))); });
    scale = 1 / max(g.peak(peaks), Limits<Real>::tiny);

    // How much each point must add to its product with the normal.
    const auto between = g.template sums<1>(span(), [&](auto at, auto& sums) {
      sums[0] += weight(at) * (at.load(points[0]) - at.load(points[1]));
    });
    const Real own_need = finite<Real>(-g.get(margin) * scale);
    if (own_need != own_need) return;
    const Values<Real, 2> needs = {own_need, own_need + between[0]};

    // A projection moves each feature by `level` times its rate, or as far as the bounds allow.
    Values<Real, 2> levels = {};
    const auto rate = [&](const Pack& w) { return is_linf ? abs(sign<Real>(w)) : abs(w); };
    const auto way = [&](const Pack& w, int k) { return w * Real(needs[k] < 0 ? -1 : 1); };
    const auto room = [&](auto at, const Pack& w, int k) {
      const Pack point = at.load(points[k]);
      return select(way(w, k) > Real(0), rows.upper(at) - point, point - rows.lower(at));
    };
    const auto move = [&](auto at, int k) {
      const Pack w = weight(at);
      return sign<Real>(way(w, k)) * min(rate(w) * levels[k], room(at, w, k));
    };

    // The gain is concave and piecewise linear in the level, so Newton's method from 0 never
    // overshoots, and ends on the right piece.
    for (int refinement = 0; refinement < kMostRefinements; ++refinement) {
      const auto totals = g.template sums<4>(span(), [&](auto at, auto& sums) {
        const Pack w = weight(at), speed = rate(w);
        RK_UNROLL
        for (int k = 0; k < 2; ++k) {
          const Pack free = speed * levels[k], limit = room(at, w, k);
          sums[2 * k] += abs(w) * min(free, limit);
          sums[2 * k + 1] += select(free < limit, abs(w) * speed, zero);
        }
      });
      bool settled = true;
      RK_UNROLL
      for (int k = 0; k < 2; ++k) {
        const Real missing = abs(needs[k]) - totals[2 * k], slope = totals[2 * k + 1];
        if (!(missing > 4 * Limits<Real>::epsilon * abs(needs[k]) && slope > 0)) continue;
        levels[k] = finite<Real>(levels[k] + missing / slope);
        settled = false;
      }
      if (settled) break;
    }

    Values<Pack, 2> sizes = {zero, zero};
    g.each(span(), [&](auto at) {
      RK_UNROLL
      for (int k = 0; k < 2; ++k) {
        const Pack d = move(at, k);
        sizes[k] = is_linf ? max(sizes[k], abs(d)) : sizes[k] + d * d;
      }
    });
    const auto length = [&](int k) {
      return max(is_linf ? g.peak(sizes[k]) : sqrt(g.total(sizes[k])), Real(1e-8));
    };
    const Real own_length = length(0);
    const Real bias = min(Real(most_bias), own_length / (own_length + length(1)));

    g.each(span(), [&](auto at) {
      const Pack own = at.load(points[0]) + move(at, 0) * Real(1 + overshoot);
      const Pack other = at.load(points[1]) + move(at, 1) * Real(1 + overshoot);
      at.store(points[0], rows.clip(at, own + (other - own) * bias));
    });
  }
};

}  // namespace rk
