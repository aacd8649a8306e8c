"""A search for an adversarial example in each sample's ball, by one attack after another."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels.attacks.engine import Engine, EngineOptions, open_engine
from robustkernels.attacks.keyed_noise import derived_seed, draw_seed, keyed_uniform
from robustkernels.attacks.problem import Bounds, Budget
from robustkernels.attacks.working_set import WorkingSet
from robustkernels.ops.attack_loss import attack_loss
from robustkernels.ops.step import l2_step_, linf_step_


class Ball(NamedTuple):
    """Where an adversarial example may lie."""

    eps: Budget
    norm: str
    bounds: Bounds
    mask: Tensor | None


class Outcome(NamedTuple):
    """For each run: its adversarial point, or else the point of its highest value."""

    points: Tensor
    value: Tensor
    success: Tensor

    @staticmethod
    def at(points: Tensor) -> "Outcome":
        value = points.new_full(points.shape[:1], -math.inf)
        return Outcome(points.clone(), value, torch.zeros_like(value, dtype=torch.bool))


def copy_rows(target: Tensor, source: Tensor, chosen: Tensor) -> None:
    if not target.is_cpu:  # Listing the rows would make the host wait.
        torch.where(chosen[:, None], source, target, out=target)
    elif len(rows := chosen.nonzero()[:, 0]):
        target.index_copy_(0, rows, source.index_select(0, rows))


class Search:
    """Which samples have fallen, and to what. Attacks name the samples by their row in the batch.

    A sample falls only in `confirm`. Its noise is keyed by `seed` and `first_index` plus its row.
    """

    def __init__(
        self,
        engine: Engine,
        eps: Budget,
        norm: str,
        seed: int,
        *,
        targeted: bool = False,
        first_index: int = 0,
    ) -> None:
        self.engine, self.problem = engine, engine.problem
        self.norm, self.seed, self.targeted, self.first_index = norm, seed, targeted, first_index
        self.step_ = linf_step_ if norm == "linf" else l2_step_
        self.order = math.inf if norm == "linf" else 2
        self.set_radius(eps)
        clean = self.problem.clean
        self.clean_logits = engine.own_logits(clean)
        self.labels = engine.labels(targeted, self.clean_logits)
        self.loss = partial(attack_loss, targeted=targeted, tolerance=engine.tolerance)
        self.examples = clean.clone()
        self.predictions = self.clean_logits.argmax(1)
        is_standing = (self.predictions == self.labels) != targeted
        is_standing &= ~self.clean_logits.isnan().any(1)
        # The size of each sample's perturbation: 0 if it needed none, infinite if none is known.
        self.distances = torch.where(is_standing.cpu(), math.inf, 0.0).double()
        self._is_retired = torch.zeros_like(is_standing)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """A sample as channels, height and width. One that is no image is one pixel high."""
        sizes = self.problem.shape[1:]
        if len(sizes) < 2:
            return 1, 1, math.prod(sizes)
        return sizes[0], math.prod(sizes[1:-1]), sizes[-1]

    def set_radius(self, eps: Budget) -> None:
        """A sample whose example lies outside the new ball stands again."""
        self.eps = self.problem.radius(eps, self.norm)
        exact = torch.as_tensor(eps, dtype=torch.float64, device="cpu").detach()
        self._exact_eps = exact.reshape(-1).expand(len(self.eps))

    def is_standing(self) -> Tensor:
        return (self.distances > self._exact_eps).to(self.eps.device) & ~self._is_retired

    def retire(self, chosen: Tensor) -> None:
        """These samples are attacked no more, though they have not fallen."""
        self._is_retired |= chosen

    def standing(self) -> Tensor:
        return self.is_standing().nonzero()[:, 0]

    def rivals(self, count: int, logits: Tensor | None = None) -> Tensor:
        """[B, K]: at most `count` classes other than the label, the likeliest first."""
        logits = self.clean_logits if logits is None else logits
        others = logits.nan_to_num().scatter(1, self.labels[:, None], -math.inf)
        ranking = others.argsort(dim=1, descending=True, stable=True)
        return ranking[:, : min(count, self.engine.classes - 1)]

    def working_set(self, samples: Tensor, **state: Tensor | None) -> WorkingSet:
        mask = self.problem.mask
        return self.engine.working_set(
            clean=self.problem.clean[samples],
            mask=None if mask is None else mask[samples],
            labels=self.labels[samples],
            **{"eps": self.eps[samples], **state},
        )

    def step(self, batch: WorkingSet, x: Tensor, gradient: Tensor, size: float | Tensor) -> Tensor:
        """Moves `x` in place, and projects it. A step of size 0 only projects."""
        region = {"eps": batch.eps, "bounds": self.problem.bounds, "mask": batch.mask}
        return self.step_(x, batch.clean, gradient, step_size=size, **region)

    def noise(
        self, samples: Tensor, purpose: object, width: int, variants: Tensor | int = 0
    ) -> Tensor:
        """Uniform in (-1, 1). `variants` tells several runs on one sample apart."""
        keys = samples + self.first_index + variants * 2**40
        return keyed_uniform(derived_seed(self.seed, purpose), keys, width).to(self.eps.dtype)

    def random_start(self, samples: Tensor, purpose: object, variants: Tensor | int = 0) -> Tensor:
        """Uniform in the Linf ball, or on the L2 sphere, and then clipped."""
        noise = self.noise(samples, purpose, self.problem.clean.shape[1], variants)
        return self.displaced(samples, noise if self.norm == "linf" else noise.erfinv_())

    def displaced(self, samples: Tensor, directions: Tensor) -> Tensor:
        """The samples moved to the edge of their balls along `directions`, and then clipped."""
        if self.problem.mask is not None:
            directions = directions * self.problem.mask[samples]
        scale = self.eps[samples] / self.lengths(directions).clamp_min(1e-12)
        return self.problem.clip(self.problem.clean[samples].addcmul_(directions, scale[:, None]))

    def lengths(self, rows: Tensor) -> Tensor:
        return rows.abs().amax(1) if self.norm == "linf" else rows.norm(dim=1)

    def confirm(self, samples: Tensor, outcome: Outcome) -> None:
        """Records each success that, strictly inside its ball, fools the caller's own model."""
        samples, points = samples[outcome.success], outcome.points[outcome.success]
        if not len(samples):
            return
        points, distances = self.inside(samples, points)
        logits = self.engine.own_logits(points)
        # Half of the attack's slack is left to cover the rounding of this pass.
        slack = self.engine.tolerance / 2 if self.engine.options.precision is None else 0.0
        fooled = self.loss(logits, self.labels[samples], tolerance=slack)[2]
        runs = zip(samples.tolist(), fooled.tolist(), distances.isfinite().tolist(), strict=True)
        chosen = {sample: run for run, (sample, *holds) in enumerate(runs) if all(holds)}
        fallen, rows = list(chosen), list(chosen.values())
        self.examples[fallen], self.distances[fallen] = points[rows], distances[rows]
        self.predictions[fallen] = logits[rows].argmax(1)

    def inside(self, samples: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
        """`points` without the rounding that left their balls, and their distances."""
        clean, eps = (
            self.problem.clean[samples].cpu().double(),
            self._exact_eps[samples.cpu(), None],
        )
        shift = points.cpu().double() - clean
        if self.norm == "linf":
            shift.clamp_(-eps, eps)
        else:
            shift *= (eps * (1 - 1e-12) / shift.norm(dim=1, keepdim=True)).clamp_max(1)
        rounded = self.problem.representable(clean + shift, clean)
        return rounded.to(points), self.lengths(rounded - clean).minimum(eps[:, 0])

    def result(self, attempts: Tensor | None = None) -> Tensor:
        """The confirmed examples. A sample that stands gets its attempt, or else stays clean."""
        rows, standing = self.examples.clone(), self.standing()
        if attempts is not None:
            rows[standing] = attempts[standing]
        return self.problem.result(rows)


@contextmanager
def open_search(
    name: str,
    model: Model,
    x: Tensor,
    y: Tensor | None,
    ball: Ball,
    targeted: bool,
    generator: torch.Generator | None,
    options: EngineOptions | None,
    passes: int,
) -> Iterator[Search | None]:
    """As `open_engine`. It yields None for an empty batch."""
    with open_engine(
        name, model, x, y, bounds=ball.bounds, mask=ball.mask, options=options, passes=passes
    ) as engine:
        seed = draw_seed(generator)
        yield Search(engine, ball.eps, ball.norm, seed, targeted=targeted) if x.numel() else None
