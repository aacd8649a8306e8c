"""The Fast Minimum-Norm attack."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_counts
from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome, open_attack
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.reference.attack_loss import FOOLED, ROBUST

# Each falls along a cosine, from the first value to the second.
_STEP_SIZES = (1.0, 0.003)  # In radii.
_LEAST_CHANGES = (0.05, 0.0003)  # Of the radius, as a share of it.
_MOST_CHANGES = (0.3, 0.02)
_MOST_GROWTH = 1.0  # Before the first success.


@public_attack("gradient")
def fmn(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    norm: str = "l2",
    steps: int = 100,
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """The smallest perturbation that projected steps find (Pintor et al., 2021).

    The ball shrinks while the iterate is adversarial, and grows otherwise. Steps are in proportion
    to its radius, so the units of ``x`` do not matter. A sample that is not fooled stays clean.
    """
    check_counts("fmn", 0, steps=steps)
    with open_attack(
        "fmn", model, x, y, norm=norm, targeted=targeted, passes=steps, **shared
    ) as context:
        context.verify(fmn_from(context, context.remaining(), steps), stretch=True)
        return context.result()


def fmn_from(
    context: AttackContext,
    samples: Tensor,
    steps: int,
    target_classes: Tensor | None = None,
    start: Tensor | None = None,
) -> Outcome:
    """One run for each sample, to its nearest adversarial point, in the region's ball or not.

    A run's value is minus that distance. One that found none has the verdict ROBUST.
    """
    margin, region = context.objective("margin"), context.region
    x_adv = region.clean[samples] if start is None else start.clone()
    active = ActiveSamples(context, samples, x_adv, target_classes=target_classes)
    if not len(samples):
        return active.outcome()
    widest = region.widest * region.norm.diameter(x_adv.shape[1])
    radius = active.region.distance(active.x_adv)
    for step in range(steps):
        region = active.region = replace(active.region, rounds_search=False)
        lead, gradient, verdict = active.ascent(margin)
        distance = _keep_nearest(active, verdict)
        gradient = gradient if region.mask is None else gradient.mul_(region.mask)
        size, least, most = (
            _cosine(*ends, step / steps) for ends in (_STEP_SIZES, _LEAST_CHANGES, _MOST_CHANGES)
        )
        # How far off the linearised boundary is.
        gap = (lead.abs() / region.norm.dual(gradient)[:, 0]).nan_to_num_(0, 0)
        change = (gap / radius).nan_to_num_(0)
        most_growth = torch.where(active.best_verdict == ROBUST, _MOST_GROWTH, most)
        grown = radius * (1 + change.clamp_min(least).minimum(most_growth))
        shrunk = radius.minimum(-active.best_value) * (1 - change.clamp(least, most))
        radius = torch.where(verdict >= FOOLED, shrunk, grown)
        radius = torch.where(distance == 0, radius.maximum(gap), radius).clamp_max_(widest)
        length = radius * torch.where(distance == 0, 1, size)
        replace(region, eps=radius).step_(active.x_adv, gradient, length)
    _keep_nearest(active, active.score(margin)[1])
    return active.outcome()


def _keep_nearest(active: ActiveSamples, verdict: Tensor) -> Tensor:
    distance, running = active.region.distance(active.x_adv), active.running
    nearness = torch.where(verdict == ROBUST, -torch.inf, -distance)
    active.keep_best(nearness, verdict.clamp_max(FOOLED))
    active.running = running
    return distance


def _cosine(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2
