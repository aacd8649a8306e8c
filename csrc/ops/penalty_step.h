// One step of an attack that minimises distance + c hinge: C&W's or EAD's. The first pass measures
// the iterate. The second keeps it if it is the best so far, and moves it. The distance's gradient
// and tanh's are never stored.
#pragma once

#include "ops/region.h"

namespace rk {

struct PenaltyStep : Op {
  static constexpr Split kSplit = Split::passes;

  Operand adversarial, clean, gradient, best;
  Region region;
  PerSample success, c, best_size, next_best_size, distance;
  double rate = 0, beta = 0;
  bool ranks_by_l1 = false;

  RK_INLINE int64_t span() const { return adversarial.width; }
  RK_INLINE int passes() const { return 2; }

 protected:
  // `move(at, region, x_adv, x, slope)` gives the next iterate.
  template <class G, class Move>
  RK_KERNEL void step(G& g, Move move) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto x_adv = g.read(adversarial), x = g.read(clean);
    const auto grad = g.read(gradient), kept = g.write(best);
    const RegionRows<G> rows(g, region);

    Values<Real, 2> sums;
    const auto measure = [&](auto at, auto& sums) {
      const Pack change = at.load(x_adv) - at.load(x);
      sums[0] += change * change;
      sums[1] += abs(change);
    };
    if (!g.pass(span(), sums, measure)) return;
    const Real elastic_net = sums[0] + Real(beta) * sums[1];
    const Real size = ranks_by_l1 ? sums[1] : elastic_net, old_size = g.get(best_size);
    const bool succeeded = g.get(success) != 0, is_best = succeeded && size < old_size;
    if (g.is_first_chunk()) {
      g.put(distance, elastic_net);
      g.put(next_best_size, is_best ? size : old_size);
    }

    const Real weight = succeeded ? 0 : g.get(c);
    const Pack steepest = Real(1e18);  // Its square is still a float.
    g.finish(span(), [&](auto at) {
      const Pack point = at.load(x_adv), centre = at.load(x);
      if (is_best) at.store(kept, point);
      const Pack slope = (point - centre) * Real(2) - at.load(grad) * weight;
      const Pack next = move(at, rows, point, centre, clamp(slope, -steepest, steepest));
      at.store(x_adv, rows.allow(at, next, centre));
    });
  }
};

struct CarliniWagnerStep : PenaltyStep {
  static constexpr int kCost = 2;
  static constexpr double kMeanDecay = 0.9, kSquareDecay = 0.999;

  Operand latent, mean, square;
  double mean_correction = 1, square_correction = 1;  // Adam's 1 - decay^t.

  RK_INLINE Values<const Operand*, 10> operands() const {
    return {&adversarial, &clean,  &gradient,     &best,         &latent,
            &mean,        &square, &region.lower, &region.upper, &region.mask};
  }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto latents = g.read(latent), means = g.read(mean), squares = g.read(square);
    const Real stride = Real(rate) / Real(mean_correction), boost = 1 / Real(square_correction);
    // (1 - tanh |w|) / 2, the share of the range to the nearer bound, which does not cancel.
    const auto tail_of = [](const Pack& w) {
      const Pack e = exp(abs(w) * Real(-2));
      return e / (e + Real(1));
    };
    step(g, [&](auto at, const auto& rows, const Pack&, const Pack&, const Pack& outer_slope) {
      const Pack lower = rows.lower(at), upper = rows.upper(at), range = upper - lower;
      const auto is_box = range < Limits<Real>::infinity;  // Otherwise the latent is the input.
      const Pack w = at.load(latents), tail = tail_of(w);
      const Pack slope =
          outer_slope * select(is_box, range * Real(2) * tail * (Real(1) - tail), Pack(Real(1)));
      const Pack m = at.load(means) * Real(kMeanDecay) + slope * Real(1 - kMeanDecay);
      const Pack v = at.load(squares) * Real(kSquareDecay) + slope * slope * Real(1 - kSquareDecay);
      const Pack moved = w - m * stride / (sqrt(v * boost) + Real(1e-8));
      const Pack clipped = clamp(moved, lower, upper), inset = range * tail_of(moved);
      at.store(means, m);
      at.store(squares, v);
      at.store(latents, select(is_box, moved, clipped));
      return select(is_box, select(moved > Real(0), upper - inset, lower + inset), clipped);
    });
  }
};

struct EadStep : PenaltyStep {
  Operand shrunk;
  double momentum = 0;

  RK_INLINE Values<const Operand*, 8> operands() const {
    return {&adversarial, &clean,        &gradient,     &best,
            &shrunk,      &region.lower, &region.upper, &region.mask};
  }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    const auto points = g.read(shrunk);
    const Real lr = rate, threshold = beta, carry = momentum;
    step(g, [&](auto at, const auto& rows, const Pack& x_adv, const Pack& x, const Pack& slope) {
      const Pack change = x_adv - x - slope * lr;
      const Pack kept = change - clamp(change, Pack(-threshold), Pack(threshold));
      const Pack point = rows.allow(at, rows.clip(at, x + kept), x);
      const Pack ahead = point + (point - at.load(points)) * carry;
      at.store(points, point);
      return rows.clip(at, ahead);
    });
  }
};

}  // namespace rk
