"""Our own order of attacks, which spends work where it can still change the answer.

Each choice is made for one sample from that sample's own runs, so it does not depend on the batch.
"""

import itertools
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from robustkernels.attacks.apgd import against_rival, ascend
from robustkernels.attacks.search import Outcome, Search
from robustkernels.attacks.square import patterned_start, wander
from robustkernels.evaluation.checks import one_step
from robustkernels.evaluation.exits import MEAN, Exits
from robustkernels.evaluation.prospects import Prospects
from robustkernels.evaluation.rounds import ROUNDS, Round
from robustkernels.evaluation.starts import STARTS

_SHORT_STEPS = 10
_SCREENING_STEPS = (10, 10, 10, 5, 5, 5, 5, 5, 5)  # For each rival, the likeliest first.
_RIVALS_FOR_THE_MEAN, _HIDDEN_GAP, _WIDEST_MEAN_GAP = 2, 0.1, 0.5
_ALWAYS_IN_REACH = 0.01  # A gap this small is worth more work, however little the runs differ.

# Square's legs, as places in its schedule of window sizes. A sample goes on to the next leg while
# a few more like the last would close its gap, and black-box search has gained on the gradients.
_SQUARE_LEGS = (0, 60, 200, 500, 1000, 2000, 3500, 5000)
_LEGS_IN_REACH, _LEAST_GAIN = 30, 0.02
# Small windows around the best point, for the gaps below each of these in turn.
_POLISH_QUERIES = range(2000, 8000, 20)
_POLISH_GAPS, _POLISH_SPREADS = (0.08, 0.04, 0.02, 0.01), 6


class Schedule:
    """The stages for the search's present radius. Each must run once, in order."""

    def __init__(self, search: Search, exits: Exits | None, has_gradients: bool) -> None:
        self.search, self.exits, self.has_gradients = search, exits, has_gradients
        self.prospects = Prospects(search)
        self.log_odds = partial(search.loss, kind="log_odds")
        self.objectives = {
            kind: partial(against_rival, partial(search.loss, kind=kind))
            for kind in ("margin", "dlr")
        }
        self.rival_count = search.engine.classes - 1

    def stages(self) -> dict[str, Callable[[], object]]:
        white_box: dict[str, Callable[[], object]] = {
            "untargeted": self._untargeted,
            "rivals": self._screen_rivals,
            **({"exits": partial(self._attack_exits, self.exits)} if self.exits else {}),
            "fgsm": self._one_step,
            "restarts": self._restart,
        }
        return (white_box if self.has_gradients else {}) | {"square": self._square}

    def _untargeted(self) -> None:
        search = self.search
        if len(samples := search.standing()):
            start = search.random_start(samples, "untargeted")
            self.prospects.record(
                samples, ascend(search, samples, start, self.log_odds, [], _SHORT_STEPS)
            )

    def _screen_rivals(self) -> None:
        ranking = self.search.rivals(len(_SCREENING_STEPS))
        for rank, (rivals, steps) in enumerate(zip(ranking.T, _SCREENING_STEPS, strict=False)):
            if len(samples := self.search.standing()):
                start = self.search.random_start(samples, ("rivals", rank))
                self._aim(samples, rivals[samples], start, steps, first_step=2)

    def _attack_exits(self, exits: Exits) -> None:
        """Aims the mean of the logits at its likeliest rivals, then each exit at the nearest."""
        search, prospects = self.search, self.prospects
        ranking = search.rivals(len(_SCREENING_STEPS), exits.clean_means)
        output_gaps = prospects.gaps.amin(1)
        mean_gaps, nearest = torch.full_like(output_gaps, torch.inf), ranking[:, 0].clone()
        for rank, rivals in enumerate(ranking.T):
            chosen = search.is_standing()
            if rank >= _RIVALS_FOR_THE_MEAN:  # Only where the output hides what the mean shows.
                chosen &= mean_gaps < (output_gaps - _HIDDEN_GAP).clamp_max(_WIDEST_MEAN_GAP)
            if len(samples := chosen.nonzero()[:, 0]):
                value = self._follow_head(exits, MEAN, samples, rivals[samples], rank)
                gaps = exits.mean_gaps(samples, rivals[samples], value)
                nearer = samples[gaps < mean_gaps[samples]]
                nearest[nearer], mean_gaps[samples] = rivals[nearer], mean_gaps[samples].fmin(gaps)
        for head in range(MEAN + 1, exits.heads):
            if len(samples := search.standing()):
                self._follow_head(exits, head, samples, nearest[samples], 0)

    def _follow_head(
        self, exits: Exits, head: int, samples: Tensor, rivals: Tensor, rank: int
    ) -> Tensor:
        """Ascends one head, then the output from where that led. Returns the head's best value."""
        start = self.search.random_start(samples, ("exits", head, rank))
        aim = rivals, torch.full_like(rivals, head)
        outcome = ascend(
            self.search, samples, start, exits.objective, aim, _SHORT_STEPS, engine=exits.engine
        )
        self._aim(samples, rivals, outcome.points, _SHORT_STEPS // 2, first_step=0.5)
        return outcome.value

    def _restart(self) -> None:
        for number, plan in enumerate(ROUNDS[self.search.norm]):
            if parts := list(self._entrants(plan, number)):
                samples, rivals, start, first_steps = map(torch.cat, zip(*parts, strict=True))
                outcome = self._ascend(samples, rivals, start, plan.steps, first_steps, plan.loss)
                # A sample may have several runs in a round, but only one in a part.
                sizes = [len(part[0]) for part in parts]
                for part, *rows in zip(parts, *(t.split(sizes) for t in outcome), strict=True):
                    self.prospects.record(part[0], Outcome(*rows), part[1])

    def _entrants(self, plan: Round, number: int) -> Iterator[tuple[Tensor, ...]]:
        """For each run of a round that has any: the samples, rivals, starts and first steps."""
        search, prospects, standing = self.search, self.prospects, self.search.standing()
        limit = self._reach(standing, plan.widest_gap, plan.spreads)
        for place, (kind, rank) in enumerate(plan.runs):
            if rank >= self.rival_count:
                continue
            gaps, rivals = prospects.nearest(standing, rank)
            if (
                kind == "fab"
            ):  # Its path leaves the ball, so the gaps inside do not rank its rivals.
                gaps, rivals = prospects.gap(standing), search.rivals(rank + 1)[standing, rank]
            samples, rivals = standing[gaps < limit], rivals[gaps < limit]
            if len(samples):
                make, first_step = STARTS[kind]
                start = make(prospects, samples, rivals, ("restarts", number, place))
                yield samples, rivals, start, torch.full_like(start[:, 0], first_step)

    def _one_step(self) -> None:
        search = self.search
        if len(samples := search.standing()):
            clean, labels = search.problem.clean[samples], search.labels[samples]
            gradient = search.engine.ascent(self.log_odds, clean, labels).gradient
            self.prospects.record(samples, one_step(search, samples, gradient))
        # On a linear model one step does as well as many, so this run's spread shows any curvature.
        if len(samples := search.standing()):
            rivals = self.prospects.nearest(samples, 0)[1]
            self._aim(samples, rivals, search.problem.clean[samples], 1, first_step=1)

    def _square(self) -> None:
        search, prospects = self.search, self.prospects
        if not len(samples := search.standing()):
            return
        white_box_gaps = prospects.gaps.amin(1)
        stripes = wander(
            search, samples, patterned_start(search, samples, "square"), search.loss, (), "start"
        )
        prospects.record(samples, stripes)
        for first, last in itertools.pairwise(_SQUARE_LEGS):
            before = prospects.gap(samples) if first else white_box_gaps[samples]
            self._wander(samples, range(first, last), ("square", first))
            gaps = prospects.gap(samples)
            is_gaining = white_box_gaps[samples] - gaps > _LEAST_GAIN
            samples = samples[is_gaining & (gaps < _LEGS_IN_REACH * (before - gaps))]
        for widest_gap in _POLISH_GAPS:
            samples = search.standing()
            is_near = prospects.gap(samples) < self._reach(samples, widest_gap, _POLISH_SPREADS)
            self._wander(samples[is_near], _POLISH_QUERIES, ("polish", widest_gap))

    def _wander(self, samples: Tensor, queries: range, purpose: object) -> None:
        if len(samples := samples[self.search.is_standing()[samples]]):
            start = self.prospects.best_points[samples]
            self.prospects.record(
                samples, wander(self.search, samples, start, self.search.loss, queries, purpose)
            )

    def _aim(
        self, samples: Tensor, rivals: Tensor, start: Tensor, steps: int, first_step: float
    ) -> None:
        outcome = self._ascend(
            samples, rivals, start, steps, torch.full_like(start[:, 0], first_step)
        )
        self.prospects.record(samples, outcome, rivals)

    def _ascend(
        self,
        samples: Tensor,
        rivals: Tensor,
        start: Tensor,
        steps: int,
        first_steps: Tensor,
        loss: str = "margin",
    ) -> Outcome:
        """Any number of runs, in batches no larger than the chunk."""
        objective, size = self.objectives[loss], len(self.search.labels)
        packs = zip(*(t.split(size) for t in (samples, start, rivals, first_steps)), strict=True)
        outcomes = [
            ascend(self.search, rows, points, objective, [aim], steps, first_step=first)
            for rows, points, aim, first in packs
        ]
        return Outcome(*map(torch.cat, zip(*outcomes, strict=True)))

    def _reach(self, samples: Tensor, widest_gap: float, spreads: float | None) -> Tensor:
        """The gap below which a sample is worth more work."""
        spread = self.prospects.spread[samples]
        if spreads is None:
            return torch.full_like(spread, widest_gap)
        return (_ALWAYS_IN_REACH + spreads * spread).clamp_max(widest_gap)
