"""Expected accuracy, for a model whose answer changes from one call to the next.

Gradients are averaged over draws. One set of draws picks each sample's example, and another scores
it, as the draw that picked an example would flatter it.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from robustkernels._utils.seeds import seed_for, seeded
from robustkernels.attacks import ActiveSamples, AttackContext, Outcome
from robustkernels.attacks.apgd import run_apgd
from robustkernels.attacks.context import Findings
from robustkernels.attacks.square import run_square
from robustkernels.engine.passes import Engine, Objective
from robustkernels.evaluation.sparse_schedule import blurred_runs
from robustkernels.evaluation.stages import PlannedStage
from robustkernels.evaluation.targets import nearest_classes

SCORING_DRAWS = 512
_PICKING_DRAWS = 64
_GRADIENT_DRAWS = 20  # AutoAttack's number.
_SURELY_FOOLED = 0.9999
_SOFTNESS = 0.3  # The width of the step from right to wrong, in deviations of the margin.
# The steps of each kind of run, and the draws for each step.
_UNTARGETED, _TARGETED, _SCREENING, _REFINING = (30, 8), (15, 6), (6, 6), (25, 16)
_TARGETS, _LONG_RUNS, _SQUARE_QUERIES, _SQUARE_DRAWS = 9, 3, 1500, 4


class _Draws(NamedTuple):
    margins: Tensor  # [draws, n]
    predictions: Tensor  # [draws, n]
    mean_logits: Tensor


class RandomContext(AttackContext):
    """Here `verify` keeps a sample's likeliest failure so far, whether or not one draw fails."""

    def __init__(self, plain: AttackContext, eps: float) -> None:
        engine = plain.engine
        options = replace(engine.options, fast=False, draws=engine.options.draws or _GRADIENT_DRAWS)
        averaging = Engine(engine.classifier, engine.x, options, 0, engine.batch_size)
        averaging.surrogate = engine.surrogate
        super().__init__(averaging, plain.region, eps, plain.labels, False, plain.noise)
        inputs = self.region.inputs
        self._on_clean = self._draw("picking", _PICKING_DRAWS, inputs, self.samples)
        deviation = self._on_clean.margins.nan_to_num(0, 0, 0).std(0)
        self.softness = (_SOFTNESS * deviation).clamp_min(1e-12)
        scored = self._draw("scoring", SCORING_DRAWS, inputs, self.samples)
        self._clean = (
            self._on_clean.mean_logits,
            scored.predictions.cpu().mode(0).values.to(self.labels),
        )
        self.are_right = [(scored.predictions == self.labels).cpu()]  # [draws, B], for each radius.
        self._scored: list[Findings] = []
        self._forget()

    def _forget(self) -> None:
        distances = torch.full((len(self.samples),), math.inf, dtype=torch.float64, device="cpu")
        self.findings = Findings(
            self.region.inputs.clone(), distances, self.clean_predictions.clone()
        )
        self._merit = self._merit_of(self._on_clean.margins, self.samples)
        self.errors = 1 - self.are_right[0].double().mean(0)

    def is_remaining(self) -> Tensor:
        return (self._merit < _SURELY_FOOLED) & (self.region.eps > 0)

    def shrink_radius(self, eps: float) -> None:
        earlier = self.findings.examples
        self.set_radius(eps)
        self._forget()
        self.verify_inputs(self.samples, earlier)

    def verify(self, outcome: Outcome, *, stretch: bool = False) -> None:
        self.verify_inputs(outcome.samples, self.region[outcome.samples].unscaled(outcome.points))

    def verify_inputs(self, samples: Tensor, inputs: Tensor) -> Tensor:
        found, size = self.findings, self.engine.batch_size or len(self.samples)
        rows, distances = found.examples.clone(), found.distances.clone()
        rows[samples], distances[samples.cpu()] = self.region[samples].strictly_inside(
            inputs, self._radii[samples.cpu()]
        )
        # Whole batches, so that each sample meets the same draws as its earlier candidates did.
        batches = torch.isin(self.samples // size, samples // size).nonzero()[:, 0]
        if len(batches):
            draws = self._draw("picking", _PICKING_DRAWS, rows, batches)
            merit = self._merit_of(draws.margins, batches)
            is_better = (merit > self._merit[batches]) & torch.isin(batches, samples)
            better = batches[is_better]
            found.examples[better], self._merit[better] = rows[better], merit[is_better]
            found.distances[better.cpu()] = distances[better.cpu()]
            is_wrong = draws.predictions[:, is_better] != self.labels[better]
            self.errors[better.cpu()] = is_wrong.cpu().double().mean(0)
        return torch.zeros_like(samples, dtype=torch.bool)

    def score(self) -> None:
        """On fresh draws, which are those of the clean inputs too: at eps 0 the two are equal."""
        found, is_clean = self.findings, (self.findings.examples == self.region.inputs).all(1).cpu()
        is_right = self.are_right[0]
        if not is_clean.all():
            predictions = self._draw(
                "scoring", SCORING_DRAWS, found.examples, self.samples
            ).predictions
            is_right = torch.where(is_clean, is_right, (predictions == self.labels).cpu())
            found.predictions.copy_(predictions.cpu().mode(0).values)
        self.are_right.append(is_right)
        self.errors = 1 - is_right.double().mean(0)
        self._scored.append(
            found._replace(distances=found.distances.where(self.errors >= 0.5, math.inf))
        )

    def summary(self) -> Findings:
        """The largest ball's examples, and the least distance at which most draws were wrong."""
        distances = torch.stack([each.distances for each in self._scored]).amin(0)
        is_wrong = self.are_right[0].double().mean(0) <= 0.5
        return self._scored[0]._replace(distances=distances.masked_fill_(is_wrong, 0))

    def _merit_of(self, margins: Tensor, samples: Tensor) -> Tensor:
        """The share of wrong answers, smoothed. Where that is flat, the mean margin decides."""
        softness = self.softness[samples]
        margins = margins.nan_to_num(1e30)
        scale = self._on_clean.margins[:, samples].nan_to_num(0, 0, 0).abs().mean(0) + softness
        lead = (margins.mean(0) / scale).nan_to_num().clamp(-1e3, 1e3).double()
        return (margins / softness).sigmoid().double().mean(0) + 1e-5 * lead / (1 + lead.abs())

    def _draw(self, purpose: str, count: int, rows: Tensor, samples: Tensor) -> _Draws:
        margin, keys, parts = self.objective(), self.noise.keys, []
        assert keys is not None
        for batch in samples.split(self.engine.batch_size or len(samples)):
            inputs, labels = rows[batch], self.labels[batch]
            margins, predictions, total = [], [], torch.zeros((), device=rows.device)
            with seeded(seed_for(self.noise.seed, purpose, int(keys[batch[0]])), rows.device):
                for _ in range(count):
                    logits, classes = self.engine.predict(inputs, batch)
                    margins.append(margin(logits, batch, labels)[0])
                    predictions.append(classes)
                    total = total + logits
            parts.append((torch.stack(margins).T, torch.stack(predictions).T, total / count))
        all_margins, all_predictions, mean_logits = map(torch.cat, zip(*parts, strict=True))
        return _Draws(all_margins.T, all_predictions.T, mean_logits)


def schedule_stages(context: RandomContext, has_gradients: bool) -> Iterator[PlannedStage]:
    def untargeted() -> None:
        _climb(context, context.objective("ce"), context.region.clean, 0.5, *_UNTARGETED)

    def targeted() -> None:
        ranking = nearest_classes(context, _TARGETS)
        if context.clean_logits.shape[1] > _TARGETS + 1:
            ranking = torch.cat([ranking, context.likeliest_classes(_LONG_RUNS)], 1)
        for rank, classes in enumerate(ranking.T):
            run = _TARGETED if rank < _LONG_RUNS else _SCREENING
            _climb(context, context.objective(), context.region.clean, 0.5, *run, classes)

    def refine() -> None:
        objective = _SoftError(context.objective(), context.softness)
        _climb(
            context,
            objective,
            context.region.points_of(context.findings.examples),
            0.25,
            *_REFINING,
        )

    def square() -> None:
        # Queries can be compared only if each meets the same draws.
        with context.engine.using(draws=_SQUARE_DRAWS, draw_seed=context.noise.seed):
            run_square(context, _SQUARE_QUERIES)

    if not has_gradients:
        yield PlannedStage("square", "black-box", square)
        return
    yield PlannedStage("untargeted", "gradient", untargeted)
    if context.clean_logits.shape[1] > 2:
        yield PlannedStage("rivals", "gradient", targeted)
    if context.region.norm.is_sparse:
        yield PlannedStage("blurred", "gradient", partial(blurred_runs, context))
    yield PlannedStage("refine", "gradient", refine)


def standard_stages(context: RandomContext) -> Iterator[PlannedStage]:
    """AutoAttack's version for random models."""
    for loss in ("ce", "dlr"):
        yield PlannedStage(f"apgd-{loss}", "gradient", partial(run_apgd, context, loss))


def _climb(
    context: RandomContext,
    objective: Objective,
    start: Tensor,
    first_step: float,
    steps: int,
    draws: int,
    classes: Tensor | None = None,
) -> None:
    """Ever shorter steps with momentum. Noise would mislead APGD's choice of a best point."""
    if not len(samples := context.remaining()):
        return
    targets = None if classes is None else classes[samples]
    active = ActiveSamples(context, samples, start[samples], target_classes=targets)
    region, direction = active.region, torch.zeros_like(active.x_adv)
    with context.engine.using(draws=draws):
        for step in range(steps):
            gradient = active.ascent(objective).gradient
            direction.lerp_(gradient / gradient.abs().amax(1, keepdim=True).clamp_min(1e-30), 0.5)
            share = first_step * (1 + math.cos(math.pi * step / steps)) / 2
            region.step_(active.x_adv, direction, region.eps * share)
    active.best = active.x_adv
    context.verify(active.outcome())


@dataclass(frozen=True, eq=False)
class _SoftError:
    """Whether a draw is wrong, smoothed. Draws far from the boundary then stop pulling."""

    margin: Objective
    softness: Tensor

    def __call__(
        self, logits: Tensor, samples: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        lead, grad_output, verdict = self.margin(logits, samples, labels)
        steps = (lead / (3 * self.softness[samples])).clamp(-15, 15)
        return (
            steps.sigmoid(),
            grad_output * (steps.sigmoid() * (-steps).sigmoid())[:, None],
            verdict,
        )
