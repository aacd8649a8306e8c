"""Targeted FAB, which seeks the smallest perturbation along a linearised boundary."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.apgd import against_rival
from robustkernels.attacks.engine import EngineOptions, Objective
from robustkernels.attacks.problem import Bounds, Budget
from robustkernels.attacks.search import Ball, Outcome, Search, copy_rows, open_search
from robustkernels.ops.fab_step import fab_step_

# An adversarial iterate steps back by this share of its way to the clean input.
_RETREAT = 0.1


@untraced
def fab(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Budget,
    norm: str = "linf",
    steps: int = 100,
    restarts: int = 1,
    rivals: int = 9,
    stop_on_success: bool = False,
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """The Fast Adaptive Boundary attack (Croce and Hein, 2020), aimed at one class at a time.

    It takes the `rivals` likeliest other classes in turn, or only `y` if `targeted`. A sample gets
    the nearest example of the first run that comes within `eps`, or with `stop_on_success` that
    run's first such example. A sample that is not fooled comes back clean.
    """
    ball = Ball(eps, norm, bounds, mask)
    with open_search("fab", model, x, y, ball, targeted, generator, options, steps) as search:
        if search is None:
            return x.detach().clone()
        search.problem.check_counts(0, steps=steps)
        search.problem.check_counts(1, restarts=restarts, rivals=rivals)
        run_fab(search, rivals, steps, restarts, stop_on_success)
        return search.result()


def run_fab(
    search: Search,
    rivals: int = 9,
    steps: int = 100,
    restarts: int = 1,
    stop_on_success: bool = True,
) -> None:
    aims: list[list[Tensor]] = [[]]
    objective: Objective = search.loss
    if not search.targeted:
        aims = [[classes] for classes in search.rivals(rivals).T]
        objective = partial(against_rival, objective)
    for rank, aim in enumerate(aims):
        for restart in range(restarts):
            if not len(samples := search.standing()):
                return
            start = search.problem.clean[samples]
            if restart:
                start.lerp_(search.random_start(samples, ("fab", rank, restart)), 0.5)
            rows = [classes[samples] for classes in aim]
            outcome = approach(search, samples, start, objective, rows, steps, stop_on_success)
            search.confirm(samples, outcome)


def approach(
    search: Search,
    samples: Tensor,
    start: Tensor,
    margin: Objective,
    aim: Sequence[Tensor],
    steps: int,
    stop_on_success: bool = True,
) -> Outcome:
    """One run from each row of `start`. Its value is minus its nearest example's distance."""
    engine, outcome = search.engine, Outcome.at(start)
    batch = search.working_set(
        samples,
        x_adv=start.clone(),
        nearest=start.clone(),
        distance=-outcome.value,
        rivals=aim[0] if aim else None,
    )

    def end(finished: Tensor) -> None:
        rows = batch.nearest, -batch.distance, batch.distance <= batch.eps
        batch.finish(finished, *zip(outcome, rows, strict=True))

    for _ in range(steps):
        per_sample = [batch.labels] if batch.rivals is None else [batch.labels, batch.rivals]
        value, normal, _ = engine.ascent(margin, batch.x_adv, *per_sample)
        region = {"bounds": search.problem.bounds, "mask": batch.mask}
        fab_step_(batch.x_adv, batch.clean, normal, value, norm=search.norm, **region)
        logits = engine.logits(batch.x_adv)
        lead, _, is_clear = search.loss(logits, batch.labels)
        distance = search.lengths(batch.x_adv - batch.clean)
        is_nearer = is_clear & (distance < batch.distance)
        batch.distance = torch.where(is_nearer, distance, batch.distance)
        copy_rows(batch.nearest, batch.x_adv, is_nearer)
        batch.x_adv.lerp_(batch.clean, (lead[:, None] > 0).to(distance.dtype) * _RETREAT)
        if stop_on_success:
            end(batch.distance <= batch.eps)
            if not batch.shrink():
                break
    end(batch.running)
    return outcome
