"""APGD in L1 (Croce and Hein, 2021), whose steps adapt how many features they move."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome
from robustkernels.engine.passes import Objective
from robustkernels.ops.keep_best import keep_best_
from robustkernels.ops.sparse_step import l1_step_

_PHASES = ((3, 0.3), (2, 0.3))  # The wider balls that come first: radii, and shares of the steps.
_REVIEW_SHARE, _FIRST_DENSITY = 0.04, 0.2
_THINNING, _SPARSER, _LEAST_STEP = 1.5, 0.95, 0.1


@dataclass(eq=False)
class _Runs(ActiveSamples):
    best_gradient: Tensor
    changed: Tensor  # How many features the best point had changed at the last review.
    step_share: Tensor  # Of the radius.


def apgd_l1_from(
    context: AttackContext,
    samples: Tensor,
    start: Tensor,
    objective: Objective,
    steps: int,
    target_classes: Tensor | None = None,
) -> Outcome:
    """One run from each row of `start`, through balls of three, two and one times the radius."""
    phases = [(widening, math.floor(share * steps)) for widening, share in _PHASES]
    for widening, count in (*phases, (1, steps - sum(count for _, count in phases))):
        if count or widening == 1:
            outcome = _phase(context, samples, start, objective, count, target_classes, widening)
            start = outcome.points
    return outcome


def _phase(
    context: AttackContext,
    samples: Tensor,
    start: Tensor,
    objective: Objective,
    steps: int,
    target_classes: Tensor | None,
    widening: int,
) -> Outcome:
    region = context.region[samples]
    limits = dict(bounds=region.bounds, mask=region.mask)
    x_adv, radius = start.clone(), widening * region.eps
    l1_step_(x_adv, region.clean, start, 0 * radius, radius, radius, **limits)  # type: ignore[arg-type]
    changed = (x_adv != region.clean).sum(1).to(radius)
    changed.clamp_max_(_THINNING * _FIRST_DENSITY * x_adv.shape[1])
    state = x_adv, torch.zeros_like(x_adv), changed, torch.ones_like(radius)
    active = _Runs(context, samples, *state, target_classes=target_classes)
    interval = max(int(_REVIEW_SHARE * steps), 1)
    for step in range(steps):
        if widening == 1:
            value, gradient, verdict = active.ascent(objective)
        else:  # Outside the true ball nothing is a success.
            value, gradient, verdict = active.ascent_at(active.x_adv, objective)
            verdict = torch.zeros_like(verdict)
        standing = active.best_value, active.best_verdict, active.running
        keep_best_(gradient, active.best_gradient, value, verdict, *standing)
        active.keep_best(value, verdict)
        if step and step % interval == 0:
            gradient = _review(active, gradient)
        region = active.region
        radius = widening * region.eps
        size = radius * active.step_share
        stride = size / (active.changed / _THINNING).clamp_min_(1)
        tensors = active.x_adv, region.clean, gradient, size, radius, stride
        l1_step_(*tensors, bounds=region.bounds, mask=region.mask)
        if not active.drop_finished():
            return active.outcome()
    if widening == 1:
        active.keep_best(*active.score(objective))
    return active.outcome()


def _review(active: _Runs, gradient: Tensor) -> Tensor:
    """A run whose best point has got sparser resumes from it with full steps. Others slow down."""
    changed = (active.best != active.region.clean).sum(1).to(active.changed)
    is_sparser, active.changed = changed < _SPARSER * active.changed, changed
    slower = (active.step_share / _THINNING).clamp_min_(_LEAST_STEP)
    active.step_share = slower.masked_fill_(is_sparser, 1)
    active.x_adv = torch.where(is_sparser[:, None], active.best, active.x_adv)
    return torch.where(is_sparser[:, None], active.best_gradient, gradient)
