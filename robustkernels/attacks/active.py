"""The samples that an attack is still working on."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustkernels.attacks.context import AttackContext, Outcome
from robustkernels.attacks.region import Region
from robustkernels.engine.passes import Ascent, Engine, Objective
from robustkernels.ops.keep_best import keep_best_

# Dropping rows copies all the state and gives the model a new batch size to tune for, so it waits
# until one in so many has finished.
_WORTH_DROPPING = 16


@dataclass(eq=False)
class ActiveSamples:
    """One run of an attack for each of some samples. Runs that have finished are dropped.

    A subclass adds its own per-sample tensors as dataclass fields, and their rows are dropped too.
    A finished row can stay for a while, with ``running`` false. Its best point no longer changes.

    Args:
        context: the batch under attack.
        samples: rows of that batch.
        x_adv: the starting points [n, D], which the attack then moves in place.
        target_classes: for each run, a class for a fused loss to aim at, unless it is targeted.

    Attributes:
        region: the threat model around the rows that are left.
        labels: of those rows.
    """

    context: AttackContext
    samples: Tensor
    x_adv: Tensor
    target_classes: Tensor | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        context, count = self.context, len(self.samples)
        self.engine: Engine = context.engine
        self.region: Region = context.region_of(self.samples)
        self.labels = context.labels[self.samples]
        self.running = torch.ones_like(self.samples, dtype=torch.bool)
        _, self.best, self.best_value, self.best_verdict = Outcome.unstarted(
            self.samples, self.x_adv.clone()
        )
        self._runs = torch.arange(count, device=self.samples.device)
        self._dropped: list[tuple[Tensor, ...]] = []
        self._first_samples, self._steps = (self.samples,), 0
        if (padded := self.engine.padded(count)) > count:
            rows = torch.arange(padded, device=self.samples.device)
            self._select(rows.clamp_max(count - 1))
            self._runs, self.running = rows, rows < count

    @property
    def per_row(self) -> tuple[Tensor, ...]:
        """What an objective takes after the logits."""
        if self.target_classes is None or self.context.targeted:
            return self.samples, self.labels
        return self.samples, self.labels, self.target_classes

    def inputs(self) -> Tensor:
        """``x_adv`` as the model is given it."""
        return self.region.searched_inputs(self.x_adv)

    def ascent(self, objective: Objective) -> Ascent:
        """The value, its gradient and the verdict at ``x_adv``.

        Args:
            objective: from ``AttackContext.objective``.
        """
        return self._ascent(objective, self.inputs())

    def ascent_at(self, points: Tensor, objective: Objective) -> Ascent:
        """As ``ascent``, at points that may lie outside the ball and off the grid.

        Args:
            points: one for each row.
            objective: from ``AttackContext.objective``.
        """
        return self._ascent(objective, self.region.unscaled(points))

    def _ascent(self, objective: Objective, inputs: Tensor) -> Ascent:
        ascent = self.engine.ascent(objective, inputs, *self.per_row)
        if self.region.scale is not None:
            ascent.gradient.mul_(self.region.scale).nan_to_num_()
        return ascent

    def score(self, objective: Objective) -> tuple[Tensor, Tensor]:
        """The value and the verdict at ``x_adv``, without a backward pass.

        Args:
            objective: from ``AttackContext.objective``.
        """
        return self.engine.score(objective, self.inputs(), *self.per_row)

    def keep_best(self, value: Tensor, verdict: Tensor, *, latest: bool = False) -> None:
        """Keeps ``x_adv`` where it is the best so far, and ends the runs that have succeeded.

        A narrow success is kept above any failure, while its run goes on to a clear one.

        Args:
            value: at ``x_adv``.
            verdict: at ``x_adv``.
            latest: whether a later point replaces an earlier one whatever their values.
        """
        standing = self.best_value, self.best_verdict, self.running
        self.best_value, self.best_verdict, self.running = keep_best_(
            self.x_adv, self.best, value, verdict, *standing, latest=latest
        )

    def finish(self, finished: Tensor) -> None:
        """Ends some runs.

        Args:
            finished: a flag for each row.
        """
        self.running = self.running & ~finished

    def drop_finished(self, *, now: bool = False) -> bool:
        """Drops finished rows if that pays, and says whether any run may still be going.

        Args:
            now: whether to look at once. Otherwise the host waits for the device only once in
                ``poll_interval`` calls.
        """
        self._steps += 1
        if not now and self._steps % self.engine.poll_interval:
            return True
        rows, kept = len(self.samples), self.running.nonzero()[:, 0]
        size = self.engine.padded(len(kept))
        if size and rows - size >= max(rows // _WORTH_DROPPING, 1):
            order = self.running.argsort(descending=True, stable=True)
            self._dropped.append(tuple(each[order[size:]] for each in self._results()))
            self._select(order[:size])
        return size > 0

    def outcome(self) -> Outcome:
        """Every run's best point, in the order in which the runs began."""
        (samples,), (_, *results) = self._first_samples, self._results()
        if self._dropped:
            runs, *results = map(torch.cat, zip(self._results(), *self._dropped, strict=True))
            results = [each[runs.argsort()] for each in results]
        return Outcome(samples, *(each[: len(samples)] for each in results))

    def _results(self) -> tuple[Tensor, ...]:
        return self._runs, self.best, self.best_value, self.best_verdict

    def _select(self, rows: Tensor) -> None:
        for name, value in vars(self).items():
            if isinstance(value, Tensor):
                vars(self)[name] = value.index_select(0, rows)
        self.region = self.region[rows]
