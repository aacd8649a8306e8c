"""APGD: projected steps with momentum, whose size halves whenever progress stalls."""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_counts
from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.annealing import Annealing, annealed_from
from robustkernels.attacks.apgd_l1 import apgd_l1_from
from robustkernels.attacks.context import AttackContext, Outcome, merge_best, open_attack
from robustkernels.attacks.losses import AttackLoss
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.threat import Numbers
from robustkernels.engine.passes import Engine, Objective
from robustkernels.ops.apgd_step import apgd_step_, initial_progress

# As shares of all steps: the first interval between reviews, how it shrinks, and its least length.
_INTERVALS = (0.22, 0.03, 0.06)


@public_attack("gradient")
def apgd(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Numbers,
    norm: str = "linf",
    steps: int = 100,
    restarts: int = 1,
    loss: AttackLoss = "ce",
    rivals: int = 0,
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """Auto-PGD (Croce and Hein, 2020).

    A sample stops at its first adversarial iterate. One that is not fooled comes back at its
    highest loss. ``loss="dlr", rivals=9`` is AutoAttack's APGD-T. In L1 it is their
    version of 2021. L0 has none, and takes steps that shorten on a fixed schedule.

    Args:
        restarts: runs from random starts, for each target class.
        rivals: how many of the likeliest other classes to aim at in turn. Any wrong class counts.
    """
    check_counts("apgd", 0, steps=steps, rivals=rivals)
    check_counts("apgd", 1, restarts=restarts)
    if rivals and (targeted or loss not in ("dlr", "margin")):
        raise ValueError('apgd: rivals needs loss="dlr" or "margin", and targeted=False')
    with open_attack(
        "apgd", model, x, y, eps=eps, norm=norm, targeted=targeted, passes=steps, **shared
    ) as context:
        return context.result(run_apgd(context, loss, rivals, steps, restarts))


def run_apgd(
    context: AttackContext,
    loss: AttackLoss = "ce",
    target_count: int = 0,
    steps: int = 100,
    restarts: int = 1,
) -> Tensor:
    """Attacks the remaining samples, and returns every sample's point of highest loss."""
    target_count *= not context.targeted
    # With three classes, DLR is constant wherever the target is the least likely of them.
    is_flat = target_count and loss == "dlr" and context.clean_logits.shape[1] == 3
    objective = context.objective("margin" if is_flat else loss)
    best = Outcome.unstarted(context.samples, context.region.clean.clone())
    for rank, classes in enumerate(
        context.likeliest_classes(target_count).T if target_count else [None]
    ):
        for restart in range(restarts):
            if not len(samples := context.remaining()):
                break
            start = context.random_start(samples, ("apgd", target_count, rank, restart))
            targets = None if classes is None else classes[samples]
            run = apgd_l1_from if context.region.norm.name == "l1" else apgd_from
            outcome = run(context, samples, start, objective, steps, targets)
            context.verify(outcome)
            merge_best(best, outcome)
    return best.points


@dataclass(eq=False)
class _Runs(ActiveSamples):
    previous: Tensor
    best_gradient: Tensor
    progress: Tensor


def apgd_from(
    context: AttackContext,
    samples: Tensor,
    start: Tensor,
    objective: Objective,
    steps: int,
    target_classes: Tensor | None = None,
    *,
    first_step: float | Tensor = 2.0,
    engine: Engine | None = None,
) -> Outcome:
    """One run from each row of `start`. `first_step` is in units of the radius."""
    if context.region.norm.is_sparse:
        plan = Annealing(reach=max(1.5 * float(torch.as_tensor(first_step).max()), 0.5))
        return annealed_from(
            context, samples, start, objective, steps, target_classes, plan=plan, engine=engine
        )
    progress = initial_progress(first_step * context.region.eps[samples])
    state = start.clone(), start.clone(), torch.zeros_like(start), progress
    active = _Runs(context, samples, *state, target_classes=target_classes)
    active.engine, reviews = engine or context.engine, _reviews(steps)
    for step in range(steps):
        value, gradient, verdict = active.ascent(objective)
        region = active.region
        active.best_value, active.best_verdict, active.running, active.progress = apgd_step_(
            *(active.x_adv, region.clean, gradient, active.previous, active.best),
            *(active.best_gradient, value, verdict, active.best_value, active.best_verdict),
            *(active.running, active.progress, region.eps),
            norm=region.norm.name,
            first=step == 0,
            interval=reviews.get(step, 0),
            bounds=region.bounds,
            mask=region.mask,
        )
        if not active.drop_finished():
            return active.outcome()
    active.keep_best(*active.score(objective))
    return active.outcome()


def _reviews(steps: int) -> dict[int, int]:
    """The steps at which the step size is reviewed, each with the interval that it ends."""
    interval, decrease, least = (max(int(share * steps), 1) for share in _INTERVALS)
    reviews, step = {}, interval
    while step < steps:
        reviews[step] = interval
        interval = max(interval - decrease, least)
        step += interval
    return reviews
