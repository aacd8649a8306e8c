"""The Fast Minimum-Norm attack."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_counts
from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.annealing import accumulate_, drift_
from robustkernels.attacks.context import AttackContext, Outcome, open_attack
from robustkernels.attacks.noise import keyed_uniform
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.region import Region
from robustkernels.reference.attack_loss import FOOLED, ROBUST

# Each falls along a cosine, from the first value to the second.
_STEP_SIZES = (1.0, 0.003)  # In radii.
_SPARSE_REACHES = (2.0, 0.2)  # The steps of L1 and L0, as multiples of the perturbation.
_LEAST_CHANGES = (0.05, 0.0003)  # Of the radius, as a share of it.
_MOST_CHANGES = (0.3, 0.02)
_JUMP_INTERVAL = 8  # So often, an L0 step lets go of the features that it has changed.
_AIMED_SHARE = 0.25  # Of the steps, which head for one class. The rest take any.
_LEAST_RADIUS = 1e-6  # As a share of the sample's largest value. It gets a run off an exact tie.
_MOST_GROWTH = 1.0  # Before the first success.


@public_attack("gradient")
def fmn(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    norm: str = "l2",
    steps: int = 100,
    candidates: int = 9,
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """The smallest perturbation that projected steps find (Pintor et al., 2021).

    The ball shrinks while the iterate is adversarial, and grows otherwise. Steps are in proportion
    to its radius, so the units of ``x`` do not matter. A sample that is not fooled stays clean.

    Args:
        candidates: of so many likeliest other classes, it sets out for the one that seems nearest.
    """
    check_counts("fmn", 0, steps=steps)
    check_counts("fmn", 1, candidates=candidates)
    with open_attack(
        "fmn", model, x, y, norm=norm, targeted=targeted, passes=steps, **shared
    ) as context:
        samples, start = context.remaining(), None
        if len(samples) and not targeted and min(candidates, context.clean_logits.shape[1] - 1) > 1:
            classes, aimed = _nearest_class(context, samples, candidates), int(_AIMED_SHARE * steps)
            start, steps = fmn_from(context, samples, aimed, classes).points, steps - aimed
        context.verify(fmn_from(context, samples, steps, start=start), stretch=True)
        return context.result()


def _nearest_class(context: AttackContext, samples: Tensor, count: int) -> Tensor:
    """By the distance of each one's linearised boundary."""
    ranking, gaps = context.likeliest_classes(count)[samples], []
    for classes in ranking.T:
        clean = context.region.clean[samples]
        active = ActiveSamples(context, samples, clean, target_classes=classes)
        lead, gradient, _ = active.ascent(context.objective("margin"))
        steepness = _steepness(active.region, active.x_adv, gradient, inward=True)
        gaps.append((-lead / steepness)[: len(samples)].nan_to_num_(math.inf, math.inf))
    return ranking.gather(1, torch.stack(gaps, 1).argmin(1, keepdim=True))[:, 0]


@dataclass(eq=False)
class _Runs(ActiveSamples):
    direction: Tensor | None  # The momentum of L1 and L0.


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
    margin, norm = context.objective("margin"), context.region.norm
    x_adv = context.region.clean[samples] if start is None else start.clone()
    direction = torch.zeros_like(x_adv) if norm.is_sparse else None
    active = _Runs(context, samples, x_adv, direction, target_classes=target_classes)
    if not len(samples):
        return active.outcome()
    region = active.region = replace(active.region, rounds_search=False)
    widest = norm.diameter(x_adv.shape[1], region.widest)
    radius = region.distance(active.x_adv)
    least = _LEAST_RADIUS * region.clean.abs().amax(1).clamp_min_(_LEAST_RADIUS)
    for step in range(steps):
        lead, gradient, verdict = active.ascent(margin)
        is_clean = keep_nearest(active, verdict) == 0
        # In L1 and L0, the steepest few features are often at their bounds.
        steepness = _steepness(region, active.x_adv, gradient, inward=norm.is_sparse)
        gap = (lead.abs() / steepness).nan_to_num_(0, 0)
        radius = _next_radius(active, radius, gap, verdict >= FOOLED, step / steps)
        radius = radius.maximum(least).clamp_max_(min(widest, torch.finfo(radius.dtype).max / 16))
        ball = replace(region, eps=radius)
        if active.direction is None:
            size = radius * torch.where(is_clean, 1, cosine(*_STEP_SIZES, step / steps))
            ball.step_(active.x_adv, gradient, size)
        else:
            accumulate_(region, active.direction, gradient, 0.8 if norm.counts else 0.3)
            noise = keyed_uniform(step, samples.new_zeros(1), x_adv.shape[1])[0].to(x_adv)
            reach = cosine(*_SPARSE_REACHES, step / steps)
            jumps = is_clean if step == 0 else None
            if norm.counts and (steps - step) % _JUMP_INTERVAL == 1:
                jumps = torch.ones_like(is_clean)
            drift_(ball, active.x_adv, active.direction, reach, noise, jumps)
    keep_nearest(active, active.score(margin)[1])
    return active.outcome()


def _steepness(region: Region, points: Tensor, gradient: Tensor, inward: bool) -> Tensor:
    """The most that the margin gains for each unit of the radius, if the model is linear."""
    gradient = gradient if region.mask is None else gradient * region.mask
    if inward:
        down, up = (side - points for side in region.bounds)
        down, up = (down, up) if region.norm.counts else (down.sign_(), up.sign_())
        gradient = torch.maximum(down.mul_(gradient), up.mul_(gradient), out=up)
    return region.norm.dual(gradient)[:, 0]


def _next_radius(
    active: ActiveSamples, radius: Tensor, gap: Tensor, is_fooled: Tensor, progress: float
) -> Tensor:
    """Towards the linearised boundary, which is `gap` away, within limits that narrow over time."""
    least, most = (cosine(*ends, progress) for ends in (_LEAST_CHANGES, _MOST_CHANGES))
    most_change = radius * torch.where(active.best_verdict == ROBUST, _MOST_GROWTH, most)
    change = torch.where(radius > 0, gap.maximum(radius * least).minimum(most_change), gap)
    nearest = -active.best_value
    if not active.region.norm.counts:
        return torch.where(is_fooled, radius.minimum(nearest) - change, radius + change)
    change = change.floor_().clamp_min_(1)
    radius = torch.where(is_fooled, radius.minimum(nearest) - change, radius + change)
    # Early on, a run may wander among more features than its best example has.
    return radius.minimum((nearest - 1) * (2 - progress)).floor_().clamp_min_(1)


def keep_nearest(active: ActiveSamples, verdict: Tensor) -> Tensor:
    """Keeps the adversarial iterates that are the nearest so far. Returns every one's distance."""
    distance, running = active.region.distance(active.x_adv), active.running
    nearness = torch.where(verdict == ROBUST, -torch.inf, -distance)
    active.keep_best(nearness, verdict.clamp_max(FOOLED))
    active.running = running
    return distance


def cosine(first: float, last: float, progress: float) -> float:
    return last + (first - last) * (1 + math.cos(math.pi * progress)) / 2
