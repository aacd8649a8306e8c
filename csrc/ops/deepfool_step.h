// Finds the nearest of several linearised boundaries and steps across it. The masked normals and
// the chosen one are never stored.
#pragma once

#include "ops/region.h"

namespace rk {

struct DeepFoolStep : Op {
  Operand adversarial, normals, gaps;  // A row of `normals` is one gradient after another.
  Region region;
  Saved lengths;
  bool is_linf = false, inward = false;
  double overshoot = 0, extra = 0;

  RK_INLINE int64_t span() const { return adversarial.width; }
  RK_INLINE Values<const Operand*, 6> operands() const {
    return {&adversarial, &normals, &gaps, &region.lower, &region.upper, &region.mask};
  }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto x_adv = g.read(adversarial), all_normals = g.read(normals);
    const auto gap_row = g.side().read(gaps);
    const RegionRows<G> rows(g, region);
    const Pack zero = Real(0);
    const auto normal = [&](auto at, int k) {
      const Pack w = finite<Real>(rows.allow(at, at.load(all_normals.from(k * span()))));
      if (!inward) return w;
      const Pack wall = select(w > Real(0), rows.upper(at), rows.lower(at));
      return select(at.load(x_adv) == wall, zero, w);
    };

    int nearest = -1;
    Real nearest_distance = Limits<Real>::infinity, nearest_scale = 1, nearest_length = 1;
    for (int k = 0; k < gaps.width; ++k) {
      Real scale;
      Values<Real, 1> sum;
      scaled_pass(g, span(), scale, sum, [&](auto at, auto& sums) {
        const Pack w = normal(at, k) * scale;
        sums[0] += is_linf ? abs(w) : w * w;
      });
      const Real scaled_length = is_linf ? sum[0] : sqrt(sum[0]), length = scaled_length / scale;
      g.save(lengths, gaps.width, k, length);
      const Real distance = max(gap_row.item(k), Real(0)) / length;
      if (!(distance < nearest_distance)) continue;
      nearest = k, nearest_distance = distance;
      nearest_scale = scale, nearest_length = scaled_length;
    }
    if (nearest < 0) return;

    const Real stride = (nearest_distance + Real(extra)) * Real(1 + overshoot);
    g.each(span(), [&](auto at) {
      const Pack w = normal(at, nearest);
      const Pack unit = is_linf ? sign<Real>(w) : w * nearest_scale / nearest_length;
      at.store(x_adv, rows.clip(at, at.load(x_adv) + unit * stride));
    });
  }
};

}  // namespace rk
