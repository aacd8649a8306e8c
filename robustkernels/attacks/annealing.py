"""The gradient search of L1 and L0, where a step settles which few features to change.

Such a search soon gets stuck, as the gradient at a feature says little about moving it all the way.
So a run may begin in a wider ball, and on the gradients of noisy copies of its iterate.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome
from robustkernels.attacks.region import Region
from robustkernels.engine.passes import Engine, Objective

_LAST_REACH = 0.3
_L0_INERTIA = 0.3  # The reach at which an L0 step is half of eps.
_L0_JITTER = 0.5  # Each slope is scaled by up to e to this power, which frees a run from cycles.
# The shares of a run after which the ball has its true size, and the noise is gone.
_WIDE_UNTIL, _BLURRED_UNTIL = 0.6, 0.7


class Annealing(NamedTuple):
    """How a run begins."""

    reach: float = 3.0  # Of a step, as a multiple of the perturbation.
    widening: float = 1.0  # Of the radius.
    blur: float = 0.0  # The noise's deviation, as a share of how far one feature can move.


@dataclass(eq=False)
class _Runs(ActiveSamples):
    direction: Tensor


def annealed_from(
    context: AttackContext,
    samples: Tensor,
    start: Tensor,
    objective: Objective,
    steps: int,
    target_classes: Tensor | None = None,
    *,
    plan: Annealing = Annealing(),  # noqa: B008
    purpose: object = "annealing",
    engine: Engine | None = None,
) -> Outcome:
    """One run from each row of `start`. From a clean row, the first step suits a linear model."""
    active = _Runs(
        context, samples, start.clone(), torch.zeros_like(start), target_classes=target_classes
    )
    active.engine = engine or context.engine
    decay = 0.8 if context.region.norm.counts else 0.7 if plan.blur else 0.3

    def widening(step: int) -> float:
        return 1 + (plan.widening - 1) * max(1 - step / steps / _WIDE_UNTIL, 0)

    purposes = [(purpose, step) for step in range(steps)]
    for step, draws in enumerate(context.noise.each_common(purposes, 2, start.shape[1])):
        blur = plan.blur * max(1 - step / steps / _BLURRED_UNTIL, 0)
        noise = 2 * draws - 1
        if blur or (step and widening(step) > 1):
            probe = _blurred(active.region, active.x_adv, blur, noise[0]) if blur else active.x_adv
            gradient = active.ascent_at(probe, objective).gradient
        else:
            value, gradient, verdict = active.ascent(objective)
            active.keep_best(value, verdict)
        region = replace(active.region, eps=active.region.eps * widening(step + 1))
        reach = plan.reach * min(_LAST_REACH / plan.reach, 1) ** (step / steps)
        is_clean = region.distance(active.x_adv) == 0 if step == 0 else None
        direction = accumulate_(region, active.direction, gradient, decay)
        drift_(region, active.x_adv, direction, reach, noise[1], is_clean)
        if not active.drop_finished():
            return active.outcome()
    active.keep_best(*active.score(objective))
    return active.outcome()


def accumulate_(region: Region, direction: Tensor, gradient: Tensor, decay: float) -> Tensor:
    """Momentum, to which each gradient adds the same length."""
    gradient = gradient if region.mask is None else gradient * region.mask
    peak = gradient.abs().amax(1, keepdim=True).clamp_min_(torch.finfo(gradient.dtype).tiny)
    scaled = gradient / peak  # So that the squares neither overflow nor vanish.
    return direction.mul_(decay).addcdiv_(scaled, scaled.norm(dim=1, keepdim=True).clamp_min_(1))


def drift_(
    region: Region,
    points: Tensor,
    direction: Tensor,
    reach: float,
    noise: Tensor,
    jumps: Tensor | None = None,
) -> None:
    """A step along `direction`, and the projection. `noise` is one row within (-1, 1).

    Rows that `jumps` flags go straight to the best point for a linear model.
    """
    if region.norm.counts:
        jittered, size = direction * (_L0_JITTER * noise).exp(), reach / (reach + _L0_INERTIA)
        if jumps is None:
            region.step_(points, jittered, region.eps * size)
        else:
            direction = torch.where(jumps[:, None], direction, jittered)
            region.step_(points, direction, torch.where(jumps, region.eps, region.eps * size))
        return
    length = (points - region.clean).norm(dim=1, keepdim=True)
    points.addcmul_(direction, reach * length / direction.norm(dim=1, keepdim=True).clamp_min(1e-6))
    if jumps is None:
        region.step_(points, direction, 0.0)
    else:
        torch.where(jumps[:, None], region.clean, points, out=points)
        region.step_(points, direction, region.eps * jumps)


def _blurred(region: Region, points: Tensor, blur: float, noise: Tensor) -> Tensor:
    span = region.spans
    if not region.norm.counts:
        span = torch.where(span < math.inf, span, region.clean.abs().amax(1, keepdim=True))
        span = span.minimum(region.eps[:, None])
    span = span if region.mask is None else span * region.mask
    normal = noise.clamp(-0.9999, 0.9999).erfinv_() * math.sqrt(2)
    return region.clip(points.addcmul(span, normal, value=blur))
