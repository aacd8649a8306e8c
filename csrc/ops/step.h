// One attack step in place: mask, momentum, ascent, projection to the ball, clipping to the bounds.
// Only the last pass writes, so neither the direction nor the perturbation is ever stored.
#pragma once

#include "ops/region.h"

namespace rk {

struct Step : Op {
  static constexpr Split kSplit = Split::passes;

  Operand adversarial, clean, gradient, momentum;
  Region region;
  PerSample step_size, eps;
  double decay = 1;

  RK_INLINE int64_t span() const { return adversarial.width; }
  RK_INLINE Values<const Operand*, 7> operands() const {
    return {&adversarial, &clean, &gradient, &momentum, &region.lower, &region.upper, &region.mask};
  }
};

template <class G>
class StepSample {
  using Real = typename G::Real;
  using Pack = typename G::Pack;

  G& g;
  const int64_t width;
  const typename G::Row gradient, momentum;
  const RegionRows<G> region;
  const Real decay;
  const Dtype dtype;
  const bool has_momentum;
  Real gradient_scale = 1, inverse_mean = 0;

  template <class At>
  RK_KERNEL Pack scaled_gradient(const At& at) const {
    return finite<Real>(region.allow(at, at.load(gradient))) * gradient_scale;
  }

  template <class At>
  RK_KERNEL Pack next_momentum(const At& at) const {
    return at.load(momentum) * decay + scaled_gradient(at) * inverse_mean;
  }

 public:
  const typename G::Row adversarial, clean;
  const Real step_size, eps;

  RK_KERNEL StepSample(const Step& op, G& g)
      : g(g),
        width(op.span()),
        gradient(g.read(op.gradient)),
        momentum(g.read(op.momentum)),
        region(g, op.region),
        decay(op.decay),
        dtype(op.adversarial.dtype),
        has_momentum(op.momentum.data),
        adversarial(g.read(op.adversarial)),
        clean(g.read(op.clean)),
        step_size(g.get(op.step_size)),
        eps(g.get(op.eps)) {
    g.require(eps >= 0 && abs(step_size) <= Limits<Real>::largest);
  }

  // Finds the mean absolute gradient, which momentum divides by. Returns as Group::pass does.
  RK_KERNEL bool prepare() {
    if (!has_momentum) return true;
    Values<Real, 1> sum;
    const auto add = [&](auto at, auto& sums) { sums[0] += abs(scaled_gradient(at)); };
    if (!scaled_pass(g, width, gradient_scale, sum, add)) return false;
    inverse_mean = sum[0] == 0 ? 0 : Real(width) / sum[0];
    return true;
  }

  template <class At>
  RK_KERNEL Pack direction(const At& at) const {
    return region.allow(at, has_momentum ? next_momentum(at) : at.load(gradient));
  }

  // `move(x_adv, x, direction)` gives the next point inside the ball.
  template <class Move>
  RK_KERNEL void finish(Move move) const {
    g.finish(width, [&](auto at) {
      const Pack x = at.load(clean);
      Pack next = region.clip(at, move(at.load(adversarial), x, direction(at)));
      if (G::kMayRound && is_half(dtype)) next = rounded_towards<Real>(dtype, next, x);
      if (has_momentum) at.store(momentum, next_momentum(at));
      at.store(adversarial, next);
    });
  }
};

struct LinfStep : Step {
  RK_INLINE int passes() const { return momentum.data ? 3 : 1; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    StepSample<G> step(*this, g);
    if (!step.prepare()) return;
    step.finish([&](const Pack& x_adv, const Pack& x, const Pack& direction) {
      const Pack moved = x_adv + sign<Real>(direction) * step.step_size;
      // The clamp alone would ignore a NaN in x.
      return clamp(moved + x * Real(0), x - step.eps, x + step.eps);
    });
  }
};

struct L2Step : Step {
  RK_INLINE int passes() const { return momentum.data ? 5 : 3; }

  template <class G>
  RK_KERNEL void run(G& g) const {
    using Real = typename G::Real;
    using Pack = typename G::Pack;
    StepSample<G> step(*this, g);
    if (!step.prepare()) return;

    // |d + a v|^2 = |d|^2 + 2 a d.v + a^2 |v|^2 gives the length after the step from the same pass
    // that gives |v|, which saves reading everything a third time.
    Real scale;
    Values<Real, 3> sums;
    const auto add = [&](auto at, auto& sums) {
      const Pack v = finite<Real>(step.direction(at)) * scale;
      const Pack d = at.load(step.adversarial) - at.load(step.clean);
      sums[0] += v * v;
      sums[1] += v * d;
      sums[2] += d * d;
    };
    if (!scaled_pass(g, span(), scale, sums, add)) return;
    const Real rate = sums[0] == 0 ? 0 : step.step_size / sqrt(sums[0]);
    const Real squares = sums[2] + (sums[0] == 0 ? 0 : step.step_size * step.step_size);
    // The sum can cancel. Adding its rounding error keeps the result on the inside.
    const Real length = sqrt(squares * (1 + 4 * Limits<Real>::epsilon) + 2 * rate * sums[1]);
    const bool inside = length <= step.eps;
    const Real shrink = step.eps / length;

    step.finish([&](const Pack& x_adv, const Pack& x, const Pack& direction) {
      const Pack ascent = finite<Real>(direction) * scale * rate;
      return inside ? x_adv + ascent : x + (x_adv - x + ascent) * shrink;
    });
  }
};

}  // namespace rk
