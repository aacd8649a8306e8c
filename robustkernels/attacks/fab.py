"""Targeted FAB, which seeks the smallest perturbation along a linearised boundary."""

from dataclasses import replace

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_counts
from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome, open_attack
from robustkernels.attacks.norms import DENSE_NORMS, norm_name
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.threat import Numbers
from robustkernels.ops.fab_step import fab_step_
from robustkernels.reference.attack_loss import FOOLED, ROBUST

# An adversarial iterate steps back by this share of its way to the clean input.
_RETREAT = 0.1


@public_attack("gradient")
def fab(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Numbers,
    norm: str = "linf",
    steps: int = 100,
    restarts: int = 1,
    rivals: int = 9,
    stop_on_success: bool = False,
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """The Fast Adaptive Boundary attack (Croce and Hein, 2020), aimed at one class at a time.

    A sample gets the nearest example of the first run that comes within ``eps``. One that is not
    fooled comes back clean.

    Args:
        norm: "linf" or "l2".
        restarts: runs for each target class, of which all but the first start at random.
        rivals: how many of the likeliest other classes to aim at in turn, unless ``targeted``.
        stop_on_success: takes a run's first example within ``eps``, and not its nearest.
    """
    check_counts("fab", 0, steps=steps)
    check_counts("fab", 1, restarts=restarts, rivals=rivals)
    norm = norm_name("fab", norm, DENSE_NORMS)
    with open_attack(
        "fab", model, x, y, eps=eps, norm=norm, targeted=targeted, passes=steps, **shared
    ) as context:
        run_fab(context, rivals, steps, restarts, stop_on_success)
        return context.result()


def run_fab(
    context: AttackContext,
    target_count: int = 9,
    steps: int = 100,
    restarts: int = 1,
    stop: bool = True,
) -> None:
    for rank, classes in enumerate(
        [None] if context.targeted else context.likeliest_classes(target_count).T
    ):
        for restart in range(restarts):
            if not len(samples := context.remaining()):
                return
            start = context.region.clean[samples]
            if restart:
                start.lerp_(context.random_start(samples, ("fab", rank, restart)), 0.5)
            targets = None if classes is None else classes[samples]
            context.verify(fab_from(context, samples, start, steps, targets, stop), stretch=True)


def fab_from(
    context: AttackContext,
    samples: Tensor,
    start: Tensor,
    steps: int,
    target_classes: Tensor | None,
    stop: bool = True,
) -> Outcome:
    """One run from each row of `start`, to its nearest adversarial point, in the ball or not."""
    margin = context.objective("margin")
    active = ActiveSamples(context, samples, start.clone(), target_classes=target_classes)
    active.region = replace(active.region, rounds_search=False)  # Its path leaves the ball.
    for _ in range(steps):
        region, running = active.region, active.running
        value, normal, _ = active.ascent(margin)
        limits = dict(norm=region.norm.name, bounds=region.bounds, mask=region.mask)
        fab_step_(active.x_adv, region.clean, normal, value, **limits)  # type: ignore[arg-type]
        lead, verdict = active.engine.score(margin, active.inputs(), active.samples, active.labels)
        distance = region.distance(active.x_adv)
        # Outside the ball a point is no success, but the nearest adversarial one is still kept.
        nearness = torch.where(verdict == ROBUST, -torch.inf, -distance)
        active.keep_best(nearness, verdict.clamp_max(FOOLED) * (distance <= region.eps))
        active.x_adv.lerp_(region.clean, (lead[:, None] > 0).to(distance.dtype) * _RETREAT)
        if not stop:
            active.running = running
        elif not active.drop_finished():
            break
    return active.outcome()
