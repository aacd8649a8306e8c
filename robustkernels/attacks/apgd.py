"""APGD: projected steps with momentum, whose size halves whenever progress stalls."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.engine import Engine, EngineOptions, Objective
from robustkernels.attacks.objectives import Loss, make_objective
from robustkernels.attacks.problem import Bounds, Budget
from robustkernels.attacks.search import Ball, Outcome, Search, copy_rows, open_search
from robustkernels.attacks.working_set import WorkingSet

_MOMENTUM = 0.25
# The step halves unless more than this share of the steps since the last review raised the value.
_RISING_SHARE = 0.75
# As shares of all steps: the first interval between reviews, how it shrinks, and its least length.
_INTERVALS = (0.22, 0.03, 0.06)


@untraced
def apgd(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Budget,
    norm: str = "linf",
    steps: int = 100,
    restarts: int = 1,
    loss: Loss = "ce",
    rivals: int = 0,
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """Auto-PGD (Croce and Hein, 2020).

    With `rivals`, it aims in turn at that many of the likeliest other classes, and any wrong class
    is a success: `loss="dlr", rivals=9` is AutoAttack's APGD-T. A sample stops at its first
    adversarial iterate. One that is not fooled comes back at its highest loss.
    """
    ball = Ball(eps, norm, bounds, mask)
    with open_search("apgd", model, x, y, ball, targeted, generator, options, steps) as search:
        if search is None:
            return x.detach().clone()
        search.problem.check_counts(0, steps=steps, rivals=rivals)
        search.problem.check_counts(1, restarts=restarts)
        if rivals and (targeted or loss not in ("dlr", "margin")):
            raise ValueError('apgd: rivals needs loss="dlr" or "margin", and targeted=False')
        return search.result(run_apgd(search, loss, rivals, steps, restarts))


def run_apgd(
    search: Search, loss: Loss = "ce", rivals: int = 0, steps: int = 100, restarts: int = 1
) -> Tensor:
    """Attacks the samples that stand, and returns each one's point of highest loss."""
    best = Outcome.at(search.problem.clean)
    aims: list[list[Tensor]] = [[search.clean_logits] if loss == "kl" else []]
    objective = make_objective(search.engine, loss, search.targeted)
    if rivals:
        aims = [[classes] for classes in search.rivals(rivals).T]
        objective = partial(against_rival, objective)
    for rank, aim in enumerate(aims):
        for restart in range(restarts):
            if not len(samples := search.standing()):
                break
            start = search.random_start(samples, ("apgd", rivals, rank, restart))
            outcome = ascend(search, samples, start, objective, [t[samples] for t in aim], steps)
            search.confirm(samples, outcome)
            better = outcome.value > best.value[samples]
            best.points[samples[better]] = outcome.points[better]
            best.value[samples[better]] = outcome.value[better]
    return best.points


def against_rival(
    objective: Objective, logits: Tensor, labels: Tensor, rivals: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    return objective(logits, labels, rivals=rivals)


def ascend(
    search: Search,
    samples: Tensor,
    start: Tensor,
    objective: Objective,
    aim: Sequence[Tensor],
    steps: int,
    *,
    first_step: float | Tensor = 2.0,
    eps: Tensor | None = None,
    engine: Engine | None = None,
) -> Outcome:
    """One run from each row of `start`, up `objective(logits, labels, *aim)`.

    `first_step` is in units of the radius. `eps` and `engine` replace those of the search.
    """
    engine, outcome = engine or search.engine, Outcome.at(start)
    eps = search.eps[samples] if eps is None else eps
    names = [f"aim{i}" for i in range(len(aim))]
    batch = search.working_set(
        samples,
        eps=eps,
        step_size=first_step * eps,
        x_adv=start.clone(),
        previous=start.clone(),
        best=start.clone(),
        best_gradient=torch.zeros_like(start),
        best_value=outcome.value.clone(),
        last_value=outcome.value.clone(),
        rises=torch.zeros_like(samples),
        was_halved=torch.ones_like(outcome.success),
        **dict(zip(names, aim, strict=True)),
    )
    reviews = _reviews(steps)
    for step in range(steps + 1):
        per_sample = [batch.labels, *(getattr(batch, name) for name in names)]
        if step < steps:
            value, gradient, success = engine.ascent(objective, batch.x_adv, *per_sample)
        else:
            value, _, success = objective(engine.logits(batch.x_adv), *per_sample)
        batch.finish(success, *zip(outcome, (batch.x_adv, value, success), strict=True))
        improved = value > batch.best_value
        batch.best_value = torch.where(improved, value, batch.best_value)
        copy_rows(batch.best, batch.x_adv, improved)
        if step == steps:
            break
        copy_rows(batch.best_gradient, gradient, improved)
        if step == 0:
            batch.reviewed_value = batch.best_value
        else:
            batch.rises += value > batch.last_value
        batch.last_value = value
        if step in reviews:
            _review(batch, gradient, reviews[step])
        _step(search, batch, gradient, _MOMENTUM if step else 0.0)
        if not batch.shrink():
            break
    batch.finish(batch.running, (outcome.points, batch.best), (outcome.value, batch.best_value))
    return outcome


def _reviews(steps: int) -> dict[int, int]:
    """The steps at which the step size is reviewed, each with the interval that it ends."""
    interval, decrease, least = (max(int(share * steps), 1) for share in _INTERVALS)
    reviews, step = {}, interval
    while step < steps:
        reviews[step] = interval
        interval = max(interval - decrease, least)
        step += interval
    return reviews


def _review(batch: WorkingSet, gradient: Tensor, interval: int) -> None:
    """A run that oscillates or has stalled halves its step, and goes back to its best point."""
    stalled = ~batch.was_halved & (batch.best_value <= batch.reviewed_value)
    halves = stalled | (batch.rises <= _RISING_SHARE * interval)
    batch.step_size = torch.where(halves, batch.step_size / 2, batch.step_size)
    copy_rows(batch.x_adv, batch.best, halves)
    copy_rows(gradient, batch.best_gradient, halves)
    batch.was_halved, batch.reviewed_value = halves, batch.best_value
    batch.rises.zero_()


def _step(search: Search, batch: WorkingSet, gradient: Tensor, momentum: float) -> None:
    moved = search.step(batch, batch.x_adv.clone(), gradient, batch.step_size)
    if momentum:
        # Written in differences, so that a feature that has not moved keeps its exact value.
        moved.lerp_(batch.x_adv, momentum).sub_(batch.previous.sub_(batch.x_adv), alpha=momentum)
        search.step(batch, moved, gradient, 0.0)
    batch.previous, batch.x_adv = batch.x_adv, moved
