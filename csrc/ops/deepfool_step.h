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
      Real scale = 1;
      Values<Real, 1> sum = {0};
      // Most normals need none of the guards, which cost more than the sum does.
      const auto row = all_normals.from(k * span());
      if (!inward && !is_linf && !region.mask.data) {
        sum = g.template sums<1>(span(), [&](auto at, auto& sums) {
          const Pack w = at.load(row);
          sums[0] += w * w;
        });
      }
      if (!(sum[0] > Real(0x1p-80) && sum[0] < Real(0x1p100))) {
        scaled_pass(g, span(), scale, sum, [&](auto at, auto& sums) {
          const Pack w = normal(at, k) * scale;
          sums[0] += is_linf ? abs(w) : w * w;
        });
      }
      const Real scaled_length = is_linf ? sum[0] : sqrt(sum[0]), length = scaled_length / scale;
      g.save(lengths, gaps.width, k, length);
      const Real distance = max(gap_row.item(k), Real(0)) / length;
      if (!(distance < nearest_distance)) continue;
      nearest = k, nearest_distance = distance;
      nearest_scale = scale, nearest_length = scaled_length;
    }
    if (nearest < 0) return;

    const Real stride = (nearest_distance + Real(extra)) * Real(1 + overshoot);
    const Real inverse_length = 1 / nearest_length;
    g.each(span(), [&](auto at) {
      const Pack w = normal(at, nearest);
      const Pack unit = is_linf ? sign<Real>(w) : w * nearest_scale * inverse_length;
      at.store(x_adv, rows.clip(at, at.load(x_adv) + unit * stride));
    });
  }
};

}  // namespace rk
