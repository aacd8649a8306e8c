"""The search, for each sample, for the weight c of the hinge in C&W and EAD."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from robustkernels.attacks.engine import Engine
from robustkernels.attacks.minimal import Goal
from robustkernels.attacks.problem import Budget, Problem
from robustkernels.attacks.working_set import WorkingSet

# Multiples of the c that a linear model would need: the first guess, and the range to start in.
_GUESS, _FLOOR, _CEILING = 1.5, 1.25, 2.5
# A round ends for a sample once this many checks in a row find its loss down by under this share.
_CHECKS, _PATIENCE, _ROUND_GAIN = 10, 2, 1e-2
# Its search ends when a success gains under this share, or c is known to within this factor.
_SEARCH_GAIN, _BRACKET = 1e-2, 1.2


@dataclass
class Optimiser(ABC):
    problem: Problem
    steps: int
    lr: float
    overshoots: ClassVar[bool] = False  # Whether its steps stay long when the gradient is small.

    @property
    def threshold(self) -> float:
        """The size of c times the gradient below which a feature does not move."""
        return 0.0

    @abstractmethod
    def start(self, batch: WorkingSet) -> None:
        """Adds the optimiser's state for a new round."""

    @abstractmethod
    def step(self, batch: WorkingSet, gradient: Tensor, success: Tensor, step: int) -> Tensor:
        """Updates `best` and `best_size`, moves `x_adv`, and returns its distance before that."""


def search(
    engine: Engine,
    optimiser: Optimiser,
    rounds: int,
    start: Budget | None,
    confidence: float,
    abort_early: bool,
    targeted: bool,
) -> Tensor:
    problem = engine.problem
    problem.check_counts(1, steps=optimiser.steps, search_steps=rounds)
    problem.check_sizes(lr=optimiser.lr, confidence=confidence)
    given = None if start is None else problem.per_sample("c", start)
    if optimiser.lr == 0:
        raise ValueError(f"{problem.name}: lr must be above 0")
    if not problem.clean.numel():
        return problem.result(problem.clean.clone())

    goal = Goal(engine, targeted, confidence)
    estimate = _linear_estimate(goal, optimiser.threshold)
    if given is None:
        c = _GUESS * estimate
    else:
        # Too small a c wastes a round. Too large a one gives a poor norm for several.
        c = given if rounds == 1 else given.clamp(_FLOOR * estimate, _CEILING * estimate)
    failed, succeeded = torch.zeros_like(c), torch.full_like(c, torch.inf)
    best, best_size = problem.clean.clone(), succeeded.clone()
    settled = torch.zeros_like(goal.is_met_already)
    for _ in range(rounds):
        batch = goal.working_set(c=c, best=best, best_size=best_size)
        batch.finish(settled)
        if not batch.shrink(now=True):
            break
        earlier, best_size, success = best_size, best_size.clone(), torch.zeros_like(settled)
        _run_round(goal, optimiser, batch, abort_early, best, best_size, success)

        failed, succeeded = torch.where(success, failed, c), torch.where(success, c, succeeded)
        if abort_early:
            # Until a c has failed, a small gain may only mean that c is still too large.
            settled |= success & (failed > 0) & (best_size > earlier * (1 - _SEARCH_GAIN))
            settled |= succeeded < failed * _BRACKET
        between = torch.where(failed > 0, failed.sqrt() * succeeded.sqrt(), succeeded / 2)
        c = torch.where(succeeded.isinf(), (10 * c).clamp_max(1e30), between)
    return goal.confirmed(best)


def _linear_estimate(goal: Goal, threshold: float) -> Tensor:
    """The c whose optimum would lie on the boundary if the model were linear, or else 1.

    There each feature moves by max(c |gradient| - threshold, 0) / 2.
    """
    problem, needed = goal.problem, goal.confidence + goal.slack
    margin, gradient, _ = goal.engine.ascent(goal.margin, problem.clean, goal.labels, needed)
    is_free = torch.where(
        gradient > 0, problem.clean < problem.upper, problem.clean > problem.lower
    )
    slopes = gradient.abs_().mul_(is_free if problem.mask is None else is_free & problem.mask)
    for _ in range(8 if threshold else 1):  # Newton's method, from above.
        c = (2 * (needed - margin) + threshold * slopes.sum(1)) / slopes.square().sum(1)
        slopes *= slopes * c[:, None] >= threshold
    return torch.where((c > 0) & c.isfinite(), c, 1)


def _run_round(
    goal: Goal,
    optimiser: Optimiser,
    batch: WorkingSet,
    abort_early: bool,
    best: Tensor,
    best_size: Tensor,
    success: Tensor,
) -> None:
    """Optimises at one c, and writes each running sample's outcome to the last three tensors."""

    def finish(finished: Tensor) -> None:
        outcome = (best, batch.best), (best_size, batch.best_size), (success, batch.success)
        batch.finish(finished, *outcome)

    batch.x_adv, batch.best = batch.clean.clone(), batch.best.clone()
    batch.success, batch.strikes = torch.zeros_like(batch.running), torch.zeros_like(batch.labels)
    batch.lowest = batch.checked = torch.full_like(batch.c, torch.inf)
    optimiser.start(batch)
    interval = max(math.ceil(optimiser.steps / _CHECKS), 10)
    for step in range(optimiser.steps):
        ascent = goal.engine.ascent(goal.margin, batch.x_adv, batch.labels, batch.needed)
        distance = optimiser.step(batch, ascent.gradient, ascent.success, step)
        batch.success |= ascent.success
        if not abort_early:
            continue
        loss = distance + batch.c * (batch.needed - ascent.value).relu_()
        batch.lowest = torch.minimum(batch.lowest, loss)
        if step % interval == 0:
            is_stalled = batch.lowest > batch.checked * (1 - _ROUND_GAIN)
            previous, batch.checked = batch.checked, batch.lowest
            if optimiser.overshoots:  # Then a loss that has risen is still on its way back.
                is_stalled &= batch.lowest < previous * (1 + _ROUND_GAIN)
                batch.lowest = torch.full_like(loss, torch.inf)
            batch.strikes = (batch.strikes + 1) * is_stalled
            finish(batch.strikes >= _PATIENCE)
            if not batch.shrink(now=True):
                return
    finish(batch.running)
