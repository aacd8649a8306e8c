"""Our own order of attacks in L1 and L0. As in `Schedule`, no choice depends on the batch."""

import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from robustkernels.attacks import AttackContext, Outcome
from robustkernels.attacks.annealing import Annealing, annealed_from
from robustkernels.attacks.sigma_zero import sigma_zero_from
from robustkernels.attacks.square import patterned_start, square_from
from robustkernels.evaluation import corners
from robustkernels.evaluation.gaps import GapTracker
from robustkernels.evaluation.stages import PlannedStage
from robustkernels.evaluation.targets import nearest_classes


class _Round(NamedTuple):
    """A run for each rank of target class, from the nearest on, whose gap is below `widest_gap`."""

    plan: Annealing
    steps: int
    widest_gap: float
    ranks: tuple[int, ...] = (0,)
    is_warm: bool = False  # Whether it starts from the best point so far.


_FIRST_STEPS, _TARGETED_STEPS = 10, 30
_SCREENING_STEPS = (8, 8, 8, 4, 4, 4, 4, 4, 4)  # For each target class, the nearest first.
# A model that was hardened against Linf needs strong noise, and an ordinary one hardly any.
_FAINT, _MILD, _STRONG = (Annealing(3, 3, blur) for blur in (0.04, 0.12, 0.35))
_SHARP, _NARROW, _POLISH = Annealing(8, 3, 0.004), Annealing(5, 1, 0.5), Annealing(1, 1.5, 0.03)
_RESTARTS = [
    _Round(_STRONG, 20, 2.0),
    _Round(_MILD, 20, 0.6),
    _Round(_SHARP, 25, 0.45, (0, 1)),
    _Round(_NARROW, 20, 0.5, (0, 1)),
    _Round(_FAINT, 25, 0.35, (0, 1, 2)),
    _Round(_STRONG, 30, 0.35, (0, 1, 2, 3)),
    _Round(_POLISH, 25, 0.2, is_warm=True),
    _Round(_SHARP, 60, 0.2, (0, 1)),
    _Round(_MILD, 50, 0.15, (0, 1)),
    _Round(_STRONG, 60, 0.12, (0, 1)),
    _Round(_FAINT, 60, 0.08, (0, 1)),
    *[_Round(_SHARP, 80, 0.1), _Round(_MILD, 80, 0.05), _Round(_POLISH, 50, 0.05, is_warm=True)]
    * 2,
]
_SIGMA_ZERO_STEPS, _SIGMA_ZERO_GAP = 200, 0.3
# The random search's legs, as places in its schedule. A sample goes on to the next leg while so
# many more like the last would close its gap.
_LEGS, _LEGS_IN_REACH = (0, 100, 300, 700, 1500, 3000, 5000), 10
_LEAST_BLIND_QUERIES = 1500  # Without a gradient, no sample stops before these.
# In L0, a sample on which gradients have misled gets a whole search for each gap that it is below.
_MUCH_HIDDEN, _FRESH_GAPS = 0.2, (2.0, 0.25, 0.12)
_STEPS_ON_MEANS, _DRAWS = 40, 4


def blurred_runs(context: AttackContext) -> None:
    """For a random model, whose gaps cannot be read from one pass: the same runs for all."""
    for plan in (_STRONG, _NARROW, _MILD, _FAINT):
        if len(samples := context.remaining()):
            start, margin = context.region.clean[samples], context.objective()
            with context.engine.using(draws=_DRAWS):
                outcome = annealed_from(
                    context, samples, start, margin, _STEPS_ON_MEANS, plan=plan, purpose=plan
                )
            context.verify(outcome)


class SparseSchedule:
    """The stages for the context's present radius. Each must run once, in order."""

    def __init__(self, context: AttackContext, has_gradients: bool) -> None:
        self.context, self.has_gradients = context, has_gradients
        self.tracker = GapTracker(context)
        self.target_count = 1 if context.targeted else context.clean_logits.shape[1] - 1
        # How much of each gap only strong noise has closed: a sign that gradients mislead.
        self._hidden = torch.zeros_like(context.region.eps)

    def stages(self) -> list[PlannedStage]:
        search = PlannedStage("square", "black-box", self._search)
        if not self.has_gradients:
            return [PlannedStage("corners", "black-box", self._corners), search]
        counting = [PlannedStage("sigma-zero", "gradient", self._sigma_zero)]
        return [
            PlannedStage("untargeted", "gradient", self._untargeted),
            PlannedStage("rivals", "gradient", self._screen_targets),
            PlannedStage("restarts", "gradient", self._restart),
            *counting * self.context.region.norm.counts,
            search,
        ]

    def _remaining(self) -> Tensor:
        """Without the samples whose budget allows no change."""
        region, samples = self.context.region, self.context.remaining()
        return samples[region.eps[samples] >= 1 if region.norm.counts else region.eps[samples] > 0]

    def _untargeted(self) -> None:
        for plan in (Annealing(), _STRONG):
            self._run(self._remaining(), None, plan, _FIRST_STEPS, ("untargeted", plan.blur), "ce")

    def _screen_targets(self) -> None:
        """Each run's first step is the best there is if the model is linear."""
        context = self.context
        if context.targeted:
            for loss in ("margin", "ce"):
                self._run(self._remaining(), None, Annealing(), _TARGETED_STEPS, loss, loss)
            return
        nearest = nearest_classes(context, len(_SCREENING_STEPS))
        for rank, (targets, steps) in enumerate(zip(nearest.T, _SCREENING_STEPS, strict=False)):
            samples = self._remaining()
            self._run(samples, targets[samples], Annealing(), steps, ("rivals", rank))

    def _restart(self) -> None:
        for number, (plan, steps, widest_gap, ranks, is_warm) in enumerate(_RESTARTS):
            samples = self._remaining()
            ranked = [self.tracker.nearest(samples, r) for r in ranks if r < self.target_count]
            for rank, (gaps, targets) in enumerate(ranked):
                chosen = (gaps < widest_gap) & self.context.is_remaining()[samples]
                start = self.tracker.best_points[samples[chosen]] if is_warm else None
                purpose = "restarts", number, rank
                self._run(samples[chosen], targets[chosen], plan, steps, purpose, start=start)

    def _run(
        self,
        samples: Tensor,
        targets: Tensor | None,
        plan: Annealing,
        steps: int,
        purpose: object,
        loss: str = "margin",
        start: Tensor | None = None,
    ) -> None:
        if len(samples):
            context, objective = self.context, self.context.objective(loss)
            start = context.region.clean[samples] if start is None else start
            before = self.tracker.gap(samples)
            self.tracker.record(
                annealed_from(
                    context, samples, start, objective, steps, targets, plan=plan, purpose=purpose
                )
            )
            if plan.blur >= _STRONG.blur:
                self._hidden[samples] += before - self.tracker.gap(samples)

    def _sigma_zero(self) -> None:
        samples = self._remaining()
        if len(samples := samples[self.tracker.gap(samples) < _SIGMA_ZERO_GAP]):
            outcome = sigma_zero_from(self.context, samples, _SIGMA_ZERO_STEPS)
            # An example that is too large still shows the way, once it is cut back.
            region = self.context.region[samples]
            region.step_(outcome.points, region.clean, 0.0)
            is_inside = -outcome.value <= region.eps
            self.tracker.record(outcome._replace(verdict=outcome.verdict * is_inside))

    def _corners(self) -> None:
        if self.context.region.clean.shape[1] <= corners.MOST_FEATURES:
            outcomes = [
                corners.best_corner(self.context, one) for one in self._remaining()[:, None]
            ]
            if outcomes:
                self.tracker.record(Outcome(*map(torch.cat, zip(*outcomes, strict=True))))

    def _search(self) -> None:
        self._search_from_the_best()
        if self.context.region.norm.counts:
            self._search_afresh()

    def _search_from_the_best(self) -> None:
        context, tracker, samples = self.context, self.tracker, self._remaining()
        for first, last in itertools.pairwise(_LEGS):
            if not len(samples := samples[context.is_remaining()[samples]]):
                return
            before, start = tracker.gap(samples), tracker.best_points[samples]
            # A point that gradients have led to gains only from small changes.
            skipped = _LEGS[-1] * self.has_gradients
            queries = range(first + skipped, last + skipped)
            tracker.record(
                square_from(context, samples, start, context.objective(), queries, "square")
            )
            if self.has_gradients or last >= _LEAST_BLIND_QUERIES:
                gaps = tracker.gap(samples)
                samples = samples[gaps < _LEGS_IN_REACH * (before - gaps)]

    def _search_afresh(self) -> None:
        context, tracker = self.context, self.tracker
        for widest_gap in _FRESH_GAPS:
            samples, purpose = self._remaining(), ("fresh", widest_gap)
            is_chosen = (self._hidden[samples] > _MUCH_HIDDEN) & (tracker.gap(samples) < widest_gap)
            if len(samples := samples[is_chosen]):
                start, margin = patterned_start(context, samples, purpose), context.objective()
                tracker.record(
                    square_from(context, samples, start, margin, range(_LEGS[-1]), purpose)
                )
