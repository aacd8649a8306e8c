"""The attack context: what every attack is given, and the one place that judges an example."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from robustkernels._utils.checks import check_choice
from robustkernels._utils.modules import Model
from robustkernels.attacks.losses import (
    FUSED_KINDS,
    AttackLoss,
    BoundaryMargin,
    CallersLoss,
    Divergence,
    FusedLoss,
)
from robustkernels.attacks.noise import Noise
from robustkernels.attacks.region import Region
from robustkernels.attacks.threat import Numbers, ThreatModel, check_bytes, check_radius, per_sample
from robustkernels.data import as_inputs, as_labels
from robustkernels.data.classes import class_names_of, listed
from robustkernels.engine.backends import no_autocast_cache
from robustkernels.engine.classifier import NO_CLASS, Classifier
from robustkernels.engine.options import EngineOptions
from robustkernels.engine.passes import Engine, Objective
from robustkernels.ops.keep_best import keep_best_
from robustkernels.reference.attack_loss import FOOLED, ROBUST

# A perturbation that rounding left short of the boundary is lengthened by these factors in turn.
_STRETCHES = (1.0, 1.002, 1.02, 1.1, 1.5)
_STRETCHES_ON_A_GRID = (1.0, 1.02, 1.05, 1.1, 1.2, 1.3, 1.5, *(2 ** (n / 2) for n in range(2, 21)))


class Outcome(NamedTuple):
    """For each run of an attack: its sample, and its best point with its value and verdict."""

    samples: Tensor
    points: Tensor
    value: Tensor
    verdict: Tensor

    @staticmethod
    def unstarted(samples: Tensor, points: Tensor) -> "Outcome":
        """One that any run improves on.

        Args:
            samples: rows of the batch.
            points: one for each.
        """
        value = points.new_full(samples.shape, -math.inf)
        return Outcome(samples, points, value, torch.zeros_like(samples, dtype=torch.uint8))


def merge_best(best: Outcome, later: Outcome) -> None:
    """Updates `best`, which has a row for every sample, wherever a later run did better."""
    rows = later.samples
    points = best.points[rows]
    standing = best.value[rows], best.verdict[rows], torch.ones_like(rows, dtype=torch.bool)
    best.value[rows], best.verdict[rows], _ = keep_best_(
        later.points, points, later.value, later.verdict, *standing
    )
    best.points[rows] = points


class Findings(NamedTuple):
    """What has been verified for each sample."""

    examples: Tensor  # Rows as the model takes them. The clean input until the sample is fooled.
    distances: Tensor  # In float64 on the CPU: 0 if it was wrong anyway, infinite if not fooled.
    predictions: Tensor


class AttackContext:
    """A batch under attack. ``open_attack`` makes one.

    Attacks name *samples* by their row in the batch, and work on *points* [n, D] of the
    ``region``. A sample counts as fooled only once ``verify`` has seen the caller's own model get
    it wrong, on an input that lies strictly within the threat model.

    Attributes:
        name: the attack's, which errors begin with.
        region: the threat model around the whole batch.
        engine: runs the model's passes.
        noise: the source of random numbers.
        samples: all the rows of the batch.
        targeted: whether ``labels`` are the classes to reach.
    """

    def __init__(
        self,
        engine: Engine,
        region: Region,
        eps: Numbers | None,
        labels: Tensor | None,
        targeted: bool,
        noise: Noise,
    ) -> None:
        self.name = engine.classifier.owner
        if targeted and labels is None:
            raise ValueError(f"{self.name}: a targeted attack needs target classes")
        self.engine, self.region, self.targeted, self.noise = engine, region, targeted, noise
        self.samples = torch.arange(len(region.clean), device=region.clean.device)
        self.confidence = 0.0  # The margin that a success needs.
        self.unconfirmed: Tensor | None = None  # Samples whose clear success did not repeat.
        self._eps, self._labels = eps, labels
        self._given_up = torch.zeros(len(self.samples), dtype=torch.bool, device="cpu")
        self._objectives: dict[AttackLoss, Objective] = {}

    @cached_property
    def labels(self) -> Tensor:
        """The caller's, or else the model's predictions."""
        return self._clean[1].clamp_min(0) if self._labels is None else self._labels

    @property
    def clean_logits(self) -> Tensor:
        return self._clean[0]

    @property
    def clean_predictions(self) -> Tensor:
        return self._clean[1]

    @cached_property
    def findings(self) -> Findings:
        is_fooled = self._judge(self.samples, *self._clean)[0].cpu()
        distances = torch.where(is_fooled, 0.0, math.inf).double()
        return Findings(self.region.inputs.clone(), distances, self.clean_predictions.clone())

    @cached_property
    def _clean(self) -> tuple[Tensor, Tensor]:
        return self.engine.predict(self.region.inputs, self.samples)

    @cached_property
    def _radii(self) -> Tensor:
        """Exactly as the caller gave them."""
        eps = torch.finfo(torch.float64).max if self._eps is None else self._eps
        exact = torch.as_tensor(eps, dtype=torch.float64, device="cpu").detach()
        return exact.reshape(-1).expand(len(self.samples))

    def is_remaining(self) -> Tensor:
        """For each sample, whether it is still to be fooled."""
        is_robust = self.findings.distances > self._radii
        return (is_robust & ~self._given_up).to(self.samples.device)

    def remaining(self) -> Tensor:
        """The samples that are still to be fooled."""
        return self.is_remaining().nonzero()[:, 0]

    def shrink_radius(self, eps: float) -> None:
        """Moves on to a smaller ball, in which only the examples that lie outside it are sought.

        Args:
            eps: the new radius.
        """
        self.set_radius(eps, ~self._given_up & ~self.is_remaining().cpu())
        check_radius(self.name, self.region)

    def set_radius(self, eps: float | Tensor, chosen: Tensor | None = None) -> None:
        """Changes the ball. A sample whose example lies outside it is to be fooled again.

        Args:
            eps: the new radius: a number, or one for each sample, in float64 on the CPU.
            chosen: flags on the CPU for the only samples to attack.
        """
        vars(self).pop("_radii", None)
        self._eps = eps
        radii = self._radii.to(self.region.eps, copy=True).contiguous()
        self.region = replace(self.region, eps=radii, is_ball=True, rounds_search=True)
        self._given_up = self._given_up if chosen is None else ~chosen

    def spare(self, samples: Tensor) -> None:
        """Leaves some samples out: they are neither attacked nor counted as fooled.

        Args:
            samples: a flag for each.
        """
        self._given_up |= samples.cpu()
        self.findings.distances[samples.cpu()] = math.inf

    def objective(self, loss: AttackLoss = "margin") -> Objective:
        """What the passes of ``ActiveSamples`` ascend.

        Args:
            loss: "ce", "margin", "dlr", "kl", or a function of the logits and the labels.
        """
        if not callable(loss):
            check_choice(self.name, "loss", loss, (*FUSED_KINDS, "kl"))
        margin = FusedLoss("margin", self.targeted, self.engine.tolerance)
        if callable(loss):
            return CallersLoss(self.name, loss, margin, self.labels)
        if loss == "kl":
            if self.targeted:
                raise ValueError(
                    f'{self.name}: loss="kl" moves away from the clean output, and has no target'
                )
            logits = self.engine.logits(self.region.inputs, self.samples)
            return Divergence(margin, logits.log_softmax(1))
        # The same object each time, as it names a captured graph.
        return self._objectives.setdefault(loss, replace(margin, kind=FUSED_KINDS[loss]))

    def boundary_objective(self) -> BoundaryMargin:
        """The margin, for attacks that end at the boundary and must know how far to pass it."""
        slack = self.engine.tolerance * self.clean_logits.nan_to_num(0, 0, 0).abs().amax(1)
        exact = FusedLoss("margin", self.targeted, 0.0, self.confidence)
        return BoundaryMargin(exact, self.confidence + slack)

    def per_sample(self, name: str, value: Numbers | None) -> Tensor | None:
        """Reads a setting that is None, or a number for all samples or for each.

        Args:
            name: the setting's, for errors.
            value: as the caller gave it.
        """
        x = self.region.inputs.view(len(self.samples), *self.region.sample_shape)
        return None if value is None else per_sample(self.name, name, value, x)

    def likeliest_classes(self, count: int, logits: Tensor | None = None) -> Tensor:
        """[B, K]: classes other than each sample's label, the likeliest first.

        Args:
            count: the most to give.
            logits: what ranks them; by default, the clean logits.
        """
        logits = self.clean_logits if logits is None else logits
        others = logits.nan_to_num().scatter(1, self.labels[:, None], -math.inf)
        ranking = others.argsort(dim=1, descending=True, stable=True)
        return ranking[:, : min(count, logits.shape[1] - 1)]

    def region_of(self, samples: Tensor) -> Region:
        """The threat model around some samples.

        Args:
            samples: rows of the batch.
        """
        return self.region if samples is self.samples else self.region[samples]

    def random_start(self, samples: Tensor, purpose: object, share: float = 1.0) -> Tensor:
        """Points drawn uniformly from the balls of some samples, and clipped.

        Args:
            samples: rows of the batch.
            purpose: as in ``Noise.draw``.
            share: of the radius to draw within.
        """

        def draw(width: int, normal: bool = False) -> Tensor:
            return self.noise.draw(
                samples, (purpose, "normal") if normal else purpose, width, normal
            )

        return self.region_of(samples).random_points(draw, share)

    def logits(self, samples: Tensor, points: Tensor) -> Tensor:
        """Of the model that the search runs on.

        Args:
            samples: rows of the batch.
            points: one for each.
        """
        return self.engine.logits(self.region_of(samples).searched_inputs(points), samples)

    def verify(self, outcome: Outcome, *, stretch: bool = False) -> None:
        """Records each run whose point, if the search took it for a success, really is one.

        Args:
            outcome: from ``ActiveSamples.outcome``.
            stretch: whether to lengthen a perturbation that rounding has left just short.
        """
        rows = (outcome.verdict != ROBUST).nonzero()[:, 0]
        samples, points = outcome.samples[rows], outcome.points[rows]
        stretches: Sequence[float] = _STRETCHES_ON_A_GRID if self.region.grid else _STRETCHES
        for factor in stretches if stretch else (1.0,):
            if not len(samples):
                return
            region = self.region[samples]
            moved = points + (factor - 1) * (points - region.clean)
            rows = (~self.verify_inputs(samples, region.unscaled(moved))).nonzero()[:, 0]
            samples, points = samples[rows], points[rows]
        if len(samples) and not stretch and not self.region.grid:
            doubtful = outcome.samples[outcome.verdict >= FOOLED]
            doubtful = doubtful[self.is_remaining()[doubtful]]
            self.unconfirmed = doubtful if len(doubtful) else self.unconfirmed

    def verify_inputs(self, samples: Tensor, inputs: Tensor) -> Tensor:
        """Brings any inputs within the threat model, and records those that then fool the model.

        Returns which do so by more than the rounding of another batch could undo.

        Args:
            samples: rows of the batch.
            inputs: a row for each, as the model takes them.
        """
        found, on_host = self.findings, samples.cpu()
        inputs, distances = self.region[samples].strictly_inside(inputs, self._radii[on_host])
        logits, predictions = self.engine.predict(inputs, samples)
        is_fooled, is_clear = self._judge(samples, logits, predictions)
        is_first = found.distances[on_host] > self._radii[on_host]
        is_kept = is_fooled.cpu() & (is_first | is_clear.cpu())
        last_runs = dict(
            zip(on_host[is_kept].tolist(), is_kept.nonzero()[:, 0].tolist(), strict=True)
        )
        fooled, runs = list(last_runs), list(last_runs.values())
        found.examples[fooled], found.distances[fooled] = inputs[runs], distances[runs]
        found.predictions[fooled] = predictions[runs]
        return is_clear

    def _judge(self, samples: Tensor, logits: Tensor, predictions: Tensor) -> tuple[Tensor, Tensor]:
        """The rule of success, and whether it holds with half of the search's slack to spare."""
        labels = self.labels[samples]
        rule = FusedLoss("margin", self.targeted, self.engine.tolerance / 2, self.confidence)
        verdict = rule(logits, samples, labels)[2]
        is_fooled = (predictions == labels) if self.targeted else (predictions != labels)
        if self.confidence:
            is_fooled &= verdict != ROBUST
        return is_fooled, is_fooled & ((verdict >= FOOLED) | (predictions == NO_CLASS))

    def result(self, attempts: Tensor | None = None) -> Tensor:
        """The verified examples, in the shape and dtype of ``x``.

        Args:
            attempts: points [B, D] for the samples that were not fooled, which else stay clean.
        """
        region = self.region
        rows = region.inputs if attempts is None else region.rounded(region.unscaled(attempts))
        if "findings" in vars(self):
            is_fooled = (self.findings.distances <= self._radii).to(rows.device)
            rows = torch.where(is_fooled[:, None], self.findings.examples, rows)
        shape = len(rows), *region.sample_shape
        return rows.to(region.dtype, copy=rows is region.inputs).view(shape)


@contextmanager
def open_attack(
    name: str,
    model: Model | Classifier,
    x: Any,
    y: Any = None,
    *,
    eps: Numbers | None = None,
    targeted: bool = False,
    passes: int = 100,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
    surrogate: Model | Classifier | None = None,
    checked: bool = True,
    batch_size: int | None = None,
    **threat: Any,
) -> Iterator[AttackContext]:
    """Checks the arguments and borrows the model. Inside, grad mode and inference mode are off.

    Args:
        name: the attack's, which errors begin with.
        model: any callable from a batch to class scores.
        x: the batch, as a tensor or an array.
        y: class indices. None takes the model's predictions.
        eps: the radius, for all samples or for each. None sets no limit.
        targeted: whether ``y`` holds the classes to reach.
        passes: about how many passes a sample will take, to weigh the fast copy's cost against.
        generator: the source of random numbers; by default, torch's global one.
        options: how to run the model.
        surrogate: a model of the same classes, whose gradients are used in place of the model's.
        checked: False skips the checks of values, each of which makes the host wait for a GPU.
        batch_size: the most samples that the model sees at once, if it treats each alone.
        threat: the arguments of ``ThreatModel``: norm, bounds, mask, scale and levels.
    """
    options = options or EngineOptions()
    classifier = _as_classifier(model, name)
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
        check_bytes(name, x, threat.get("bounds", (0, 1)))
        x, labels = _read_batch(name, x, y, classifier)
        if x.is_cuda:
            stack.enter_context(torch.cuda.device(x.device))
        region = ThreatModel(**threat).around(x, eps, name, checked=checked)
        stack.enter_context(no_autocast_cache())
        stack.enter_context(classifier.lent(options.eval_mode))
        batch = region.inputs.view(x.shape).to(x.dtype)
        engine = Engine(classifier, batch, options, passes, batch_size, labels if checked else None)
        stack.enter_context(closing(engine))
        if surrogate is not None:
            other = stack.enter_context(as_surrogate(surrogate, name).lent(options.eval_mode))
            if checked and len(x):
                _check_surrogate(other, classifier, batch[:batch_size])
            engine.surrogate = Engine(other, batch, options, passes, batch_size)
        yield AttackContext(engine, region, eps, labels, targeted, Noise(region.clean, generator))


def as_surrogate(model: Model | Classifier, name: str) -> Classifier:
    if not callable(model):
        raise TypeError(f"{name}: the surrogate must be a model, but is a {type(model).__name__}")
    return _as_classifier(model, name)


def _check_surrogate(surrogate: Classifier, classifier: Classifier, x: Tensor) -> None:
    try:
        classes = surrogate(x).shape[1]
    except RuntimeError as error:
        raise ValueError(f"{classifier.owner}: the surrogate fails on x: {error}") from error
    wanted = classifier.classes or classifier(x).shape[1]
    names, own = (class_names_of(nn.ModuleList(each.roots)) for each in (surrogate, classifier))
    if classes != wanted or (names and own and not _in_same_order(names, own)):
        raise ValueError(
            f"{classifier.owner}: the surrogate must have the model's classes, in the same order, "
            f"but has {listed(names) if names else classes} for {listed(own) if own else wanted}"
        )


def _in_same_order(names: list[str], others: list[str]) -> bool:
    """Unless a name that both have is at another place."""
    places = {name.casefold(): place for place, name in enumerate(others)}
    is_moved = (places.get(name.casefold(), place) != place for place, name in enumerate(names))
    return names == others or not any(is_moved)


def _as_classifier(model: Model | Classifier, name: str) -> Classifier:
    return model if isinstance(model, Classifier) else Classifier(model, name)


def _read_batch(name: str, x: Any, y: Any, classifier: Classifier) -> tuple[Tensor, Tensor | None]:
    try:
        if not isinstance(x, Tensor):
            x = as_inputs(x, classifier.dtype).to(classifier.device)
        labels = None if y is None or not x.dim() else as_labels(y, len(x)).to(x.device, copy=True)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None
    # Autograd refuses tensors that were made in inference mode.
    return x.clone() if x.is_inference() else x, labels
