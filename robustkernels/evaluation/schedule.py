"""Our own order of attacks, which spends work where it can still change the answer.

Each choice is made for one sample from that sample's own runs, so it does not depend on the batch.
"""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from robustkernels.attacks import AttackContext, Outcome
from robustkernels.attacks.apgd import apgd_from
from robustkernels.attacks.pgd import run_pgd
from robustkernels.attacks.square import patterned_start, square_from
from robustkernels.evaluation.exits import MEAN, Exits
from robustkernels.evaluation.gaps import GapTracker
from robustkernels.evaluation.rounds import ROUNDS, Round
from robustkernels.evaluation.stages import PlannedStage
from robustkernels.evaluation.starts import STARTS
from robustkernels.evaluation.targets import nearest_classes

_SHORT_STEPS, _TARGETED_STEPS = 10, 30
_SCREENING_STEPS = (10, 10, 10, 5, 5, 5, 5, 5, 5)  # For each target class, the nearest first.
_TARGETS_FOR_THE_MEAN, _HIDDEN_GAP, _WIDEST_MEAN_GAP = 2, 0.1, 0.5
_ALWAYS_IN_REACH = 0.01  # A gap this small is worth more work, however little the runs differ.

# Square's legs, as places in its schedule of window sizes. A sample goes on to the next leg while
# a few more like the last would close its gap, and black-box search has gained on the gradients.
_SQUARE_LEGS = (0, 60, 200, 500, 1000, 2000, 3500, 5000)
_LEGS_IN_REACH, _LEAST_GAIN = 30, 0.02
# Small windows around the best point, for the gaps below each of these in turn.
_POLISH_QUERIES = range(2000, 8000, 20)
_POLISH_GAPS, _POLISH_SPREADS = (0.08, 0.04, 0.02, 0.01), 6


class Schedule:
    """The stages for the context's present radius. Each must run once, in order."""

    def __init__(self, context: AttackContext, exits: Exits | None, has_gradients: bool) -> None:
        self.context, self.exits, self.has_gradients = context, exits, has_gradients
        self.tracker = GapTracker(context)
        self.target_count = 1 if context.targeted else context.clean_logits.shape[1] - 1

    def stages(self) -> list[PlannedStage]:
        exits = [self.exits] if self.exits else []
        white_box = [
            PlannedStage("untargeted", "gradient", self._untargeted),
            PlannedStage("rivals", "gradient", self._screen_targets),
            *(PlannedStage("exits", "gradient", partial(self._attack_exits, e)) for e in exits),
            PlannedStage("fgsm", "one-step", self._one_step),
            PlannedStage("restarts", "gradient", self._restart),
        ]
        black_box = PlannedStage("square", "black-box", self._square)
        return [*white_box, black_box] if self.has_gradients else [black_box]

    def _untargeted(self) -> None:
        context = self.context
        if len(samples := context.remaining()):
            start, objective = context.random_start(samples, "untargeted"), context.objective("ce")
            self.tracker.record(apgd_from(context, samples, start, objective, _SHORT_STEPS))

    def _screen_targets(self) -> None:
        """The nearest classes, and then any of the likeliest that are not among those."""
        context, count = self.context, len(_SCREENING_STEPS)
        if context.targeted:
            for rank, loss in enumerate(("ce", "margin", "ce")):
                samples = context.remaining()
                self._screen(samples, context.labels, rank, _TARGETED_STEPS, loss)
            return
        nearest = nearest_classes(context, count)
        for rank, (targets, steps) in enumerate(zip(nearest.T, _SCREENING_STEPS, strict=False)):
            self._screen(context.remaining(), targets, rank, steps)
        for rank, targets in enumerate(context.likeliest_classes(count).T):
            is_new = context.is_remaining() & (nearest != targets[:, None]).all(1)
            self._screen(is_new.nonzero()[:, 0], targets, count + rank, _SCREENING_STEPS[-1])

    def _screen(
        self, samples: Tensor, targets: Tensor, rank: int, steps: int, loss: str = "margin"
    ) -> None:
        if len(samples):
            start = self.context.random_start(samples, ("rivals", rank))
            self._run_towards(samples, targets[samples], start, steps, 2, loss)

    def _attack_exits(self, exits: Exits) -> None:
        """Aims the mean of the logits at its likeliest targets, then each exit at the nearest."""
        context, tracker = self.context, self.tracker
        ranking = context.likeliest_classes(len(_SCREENING_STEPS), exits.clean_means)
        output_gaps = tracker.gaps.amin(1)
        mean_gaps, nearest = torch.full_like(output_gaps, torch.inf), ranking[:, 0].clone()
        for rank, targets in enumerate(ranking.T):
            chosen = context.is_remaining()
            if rank >= _TARGETS_FOR_THE_MEAN:  # Only where the output hides what the mean shows.
                chosen &= mean_gaps < (output_gaps - _HIDDEN_GAP).clamp_max(_WIDEST_MEAN_GAP)
            if len(samples := chosen.nonzero()[:, 0]):
                value = self._follow_head(exits, MEAN, samples, targets[samples], rank)
                gaps = exits.mean_gaps(samples, targets[samples], value)
                nearer = samples[gaps < mean_gaps[samples]]
                nearest[nearer], mean_gaps[samples] = targets[nearer], mean_gaps[samples].fmin(gaps)
        for head in range(MEAN + 1, exits.heads):
            if len(samples := context.remaining()):
                self._follow_head(exits, head, samples, nearest[samples], 0)

    def _follow_head(
        self, exits: Exits, head: int, samples: Tensor, targets: Tensor, rank: int
    ) -> Tensor:
        """Ascends one head, then the output from where that led. Returns the head's best value."""
        start = self.context.random_start(samples, ("exits", head, rank))
        objective = exits.objective(head)
        outcome = apgd_from(
            self.context, samples, start, objective, _SHORT_STEPS, targets, engine=exits.engine
        )
        self._run_towards(samples, targets, outcome.points, _SHORT_STEPS // 2, first_step=0.5)
        return outcome.value

    def _restart(self) -> None:
        for number, plan in enumerate(ROUNDS[self.context.region.norm.name]):
            if parts := list(self._entrants(plan, number)):
                outcome = self._run_round(plan, *map(torch.cat, zip(*parts, strict=True)))
                # A sample may have several runs in a round, but only one in a part.
                sizes = [len(part[0]) for part in parts]
                for part, *rows in zip(parts, *(t.split(sizes) for t in outcome), strict=True):
                    self.tracker.record(Outcome(*rows), part[1])

    def _entrants(self, plan: Round, number: int) -> Iterator[tuple[Tensor, ...]]:
        """For each run of a round that has any: the samples, targets, starts and first steps."""
        context, tracker, remaining = self.context, self.tracker, self.context.remaining()
        limit = self._reach(remaining, plan.widest_gap, plan.spreads)
        for place, (kind, rank) in enumerate(plan.runs):
            if rank >= self.target_count:
                continue
            gaps, targets = tracker.nearest(remaining, rank)
            # FAB's path leaves the ball, so the gaps inside do not rank its targets.
            if kind == "fab" and not context.targeted:
                gaps, targets = (
                    tracker.gap(remaining),
                    context.likeliest_classes(rank + 1)[remaining, rank],
                )
            samples, targets = remaining[gaps < limit], targets[gaps < limit]
            if len(samples):
                make, first_step = STARTS[kind]
                start = make(tracker, samples, targets, ("restarts", number, place))
                yield samples, targets, start, torch.full_like(start[:, 0], first_step)

    def _one_step(self) -> None:
        context = self.context
        if len(samples := context.remaining()):
            self.tracker.record(run_pgd(context, samples, 1, context.region.eps, judged=True))
        # On a linear model one step does as well as many, so this run's spread shows any curvature.
        if len(samples := context.remaining()):
            targets = self.tracker.nearest(samples, 0)[1]
            self._run_towards(samples, targets, context.region.clean[samples], 1, first_step=1)

    def _square(self) -> None:
        context, tracker = self.context, self.tracker
        if not len(samples := context.remaining()):
            return
        white_box_gaps = tracker.gaps.amin(1)
        start = patterned_start(context, samples, "square")
        tracker.record(square_from(context, samples, start, context.objective(), (), "start"))
        for first, last in itertools.pairwise(_SQUARE_LEGS):
            before = tracker.gap(samples) if first else white_box_gaps[samples]
            self._run_square(samples, range(first, last), ("square", first))
            gaps = tracker.gap(samples)
            is_gaining = white_box_gaps[samples] - gaps > _LEAST_GAIN
            samples = samples[is_gaining & (gaps < _LEGS_IN_REACH * (before - gaps))]
        for widest_gap in _POLISH_GAPS:
            samples = context.remaining()
            is_near = tracker.gap(samples) < self._reach(samples, widest_gap, _POLISH_SPREADS)
            self._run_square(samples[is_near], _POLISH_QUERIES, ("polish", widest_gap))

    def _run_square(self, samples: Tensor, queries: range, purpose: object) -> None:
        if len(samples := samples[self.context.is_remaining()[samples]]):
            start = self.tracker.best_points[samples]
            margin = self.context.objective()
            self.tracker.record(square_from(self.context, samples, start, margin, queries, purpose))

    def _run_towards(
        self,
        samples: Tensor,
        targets: Tensor,
        start: Tensor,
        steps: int,
        first_step: float,
        loss: str = "margin",
    ) -> None:
        objective = self.context.objective(loss)
        outcome = apgd_from(
            self.context, samples, start, objective, steps, targets, first_step=first_step
        )
        self.tracker.record(outcome, targets)

    def _run_round(
        self, plan: Round, samples: Tensor, targets: Tensor, start: Tensor, first_steps: Tensor
    ) -> Outcome:
        """Any number of runs, holding no more of them at once than the pool has samples."""
        context, objective = self.context, self.context.objective(plan.loss)
        columns = (
            each.split(len(context.samples)) for each in (samples, start, targets, first_steps)
        )
        outcomes = [
            apgd_from(context, rows, points, objective, plan.steps, classes, first_step=first)
            for rows, points, classes, first in zip(*columns, strict=True)
        ]
        return Outcome(*map(torch.cat, zip(*outcomes, strict=True)))

    def _reach(self, samples: Tensor, widest_gap: float, spreads: float | None) -> Tensor:
        """The gap below which a sample is worth more work."""
        spread = self.tracker.spread[samples]
        if spreads is None:
            return torch.full_like(spread, widest_gap)
        return (_ALWAYS_IN_REACH + spreads * spread).clamp_max(widest_gap)
