"""What C&W and EAD share: each minimises a distance plus c times a hinge, and searches for c."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from robustkernels._utils.checks import check_counts, check_sizes
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome
from robustkernels.attacks.losses import BoundaryMargin
from robustkernels.attacks.threat import Numbers
from robustkernels.reference.attack_loss import FOOLED

# Multiples of the c that a linear model would need: the first guess, and the range to start in.
_GUESS, _FLOOR, _CEILING = 1.5, 1.25, 2.5
# A round ends for a sample once this many checks in a row find its loss down by under this share.
_CHECKS, _PATIENCE, _ROUND_GAIN = 10, 2, 1e-2
# Its search ends when a success gains under this share, or c is known to within this factor.
_SEARCH_GAIN, _BRACKET = 1e-2, 1.2


@dataclass(eq=False)
class PenaltyRuns(ActiveSamples, ABC):
    """One round, at one c for each sample. Here `best_value` is a size, and smaller is better."""

    c: Tensor
    steps: int
    lr: float
    overshoots: ClassVar[bool] = False  # Whether its steps stay long when the gradient is small.

    @abstractmethod
    def start(self) -> None:
        """Adds the optimiser's state."""

    @abstractmethod
    def step(self, gradient: Tensor, success: Tensor, step: int) -> Tensor:
        """Updates `best` and `best_value`, moves `x_adv`, and returns its distance before that."""

    def run(self, margin: BoundaryMargin, abort_early: bool) -> Outcome:
        self.start()
        self.needed, self.strikes = margin.needed[self.samples], torch.zeros_like(self.labels)
        self.best_value = self.lowest = self.checked = torch.full_like(self.c, torch.inf)
        interval = max(math.ceil(self.steps / _CHECKS), 10)
        for step in range(self.steps):
            lead, gradient, verdict = self.ascent(margin)
            distance = self.step(gradient, (verdict >= FOOLED) & self.running, step)
            if not abort_early:
                continue
            loss = distance + self.c * (self.needed - lead).relu_()
            self.lowest = torch.minimum(self.lowest, loss)
            if step % interval == 0:
                is_stalled = self.lowest > self.checked * (1 - _ROUND_GAIN)
                previous, self.checked = self.checked, self.lowest
                if self.overshoots:  # Then a loss that has risen is still on its way back.
                    is_stalled &= self.lowest < previous * (1 + _ROUND_GAIN)
                    self.lowest = torch.full_like(loss, torch.inf)
                self.strikes = (self.strikes + 1) * is_stalled
                self._keep_last_if_none()
                self.finish(self.strikes >= _PATIENCE)
                if not self.drop_finished(now=True):
                    break
        self._keep_last_if_none()
        return self.outcome()

    def _keep_last_if_none(self) -> None:
        """It may fool the model by less than the slack."""
        has_none = self.best_value.isinf() & self.running
        self.best = torch.where(has_none[:, None], self.x_adv, self.best)


def search_for_c(
    context: AttackContext,
    make_runs: Callable[..., PenaltyRuns],
    steps: int,
    lr: float,
    rounds: int,
    first_c: Numbers | None,
    confidence: float,
    abort_early: bool,
    beta: float = 0.0,
) -> Tensor:
    check_counts(context.name, 1, steps=steps, search_steps=rounds)
    check_sizes(context.name, lr=lr, confidence=confidence)
    if lr == 0:
        raise ValueError(f"{context.name}: lr must be above 0")
    given = context.per_sample("c", first_c)
    context.confidence, clean = confidence, context.region.clean
    if not len(context.remaining()):
        return context.result()

    margin = context.boundary_objective()
    estimate = _linear_estimate(context, margin, beta / lr)
    if given is None:
        c = _GUESS * estimate
    else:
        # Too small a c wastes a round. Too large a one gives a poor norm for several.
        c = given if rounds == 1 else given.clamp(_FLOOR * estimate, _CEILING * estimate)
    failed, succeeded = torch.zeros_like(c), torch.full_like(c, torch.inf)
    best, best_size, settled = clean.clone(), succeeded.clone(), ~context.is_remaining()
    for _ in range(rounds):
        if not len(samples := (~settled).nonzero()[:, 0]):
            break
        outcome = make_runs(context, samples, clean[samples], c[samples], steps, lr).run(
            margin, abort_early
        )
        size = torch.full_like(c, torch.inf).index_copy_(0, samples, outcome.value)
        is_better = ((size < best_size) | best_size.isinf())[samples, None]
        best[samples] = torch.where(is_better, outcome.points, best[samples])
        success, earlier, best_size = size.isfinite(), best_size, best_size.minimum(size)

        failed, succeeded = torch.where(success, failed, c), torch.where(success, c, succeeded)
        if abort_early:
            # Until a c has failed, a small gain may only mean that c is still too large.
            settled |= success & (failed > 0) & (best_size > earlier * (1 - _SEARCH_GAIN))
            settled |= succeeded < failed * _BRACKET
        between = torch.where(failed > 0, failed.sqrt() * succeeded.sqrt(), succeeded / 2)
        c = torch.where(succeeded.isinf(), (10 * c).clamp_max(1e30), between)
    context.verify(Outcome(context.samples, best, best_size, context.is_remaining()), stretch=True)
    return context.result()


def _linear_estimate(context: AttackContext, margin: BoundaryMargin, threshold: float) -> Tensor:
    """The c whose optimum would lie on the boundary if the model were linear, or else 1.

    There each feature moves by max(c |gradient| - threshold, 0) / 2.
    """
    region, needed = context.region, margin.needed
    lead, gradient, _ = ActiveSamples(context, context.samples, region.clean).ascent(margin)
    lower, upper = region.bounds
    is_free = torch.where(gradient > 0, region.clean < upper, region.clean > lower)
    slopes = gradient.abs_().mul_(is_free if region.mask is None else is_free & region.mask)
    for _ in range(8 if threshold else 1):  # Newton's method, from above.
        c = (2 * (needed - lead) + threshold * slopes.sum(1)) / slopes.square().sum(1)
        slopes *= slopes * c[:, None] >= threshold
    return torch.where((c > 0) & c.isfinite(), c, 1)
