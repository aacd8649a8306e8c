"""Evaluates a pool of chunks together, at every radius."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robustkernels.attacks import AttackContext
from robustkernels.evaluation import stages
from robustkernels.evaluation.checks import Probes
from robustkernels.evaluation.chunks import Chunk, ChunkResult
from robustkernels.evaluation.exits import Exits
from robustkernels.evaluation.outside import run_outside
from robustkernels.evaluation.schedule import Schedule
from robustkernels.evaluation.settings import Settings
from robustkernels.evaluation.stages import Attack, PlannedStage

_BOOKKEEPING = ("clean", "checks", "reused")


@dataclass
class _Done:
    """A stage that has run."""

    eps: float
    name: str
    seconds: float
    passes: int
    fooled: Tensor  # A flag for each sample.


class PoolRun:
    """Radii go from the largest down. A failed search is the costly kind, and this way a sample has
    at most one: what withstands a ball is not attacked in a smaller one.

    `announce` hears of each stage, and of how many samples are fooled so far.
    """

    def __init__(
        self, context: AttackContext, settings: Settings, announce: Callable[[str, int], object]
    ) -> None:
        self.context, self.settings, self.announce = context, settings, announce
        self.eps = settings.radii[0]
        self.exits: Exits | None = None
        self.done: list[_Done] = []
        self.is_fooled = torch.zeros(len(context.samples), dtype=torch.bool, device="cpu")

    def run(self, chunks: list[Chunk]) -> list[ChunkResult]:
        context, settings = self.context, self.settings
        with self._measured("clean"):
            context.remaining()
        with self._measured("checks"):
            self.probes = Probes(context)
            if settings.protocol == "schedule" and stages.DEFAULT in settings.attacks:
                self.exits = Exits.of(context)
        with closing(self.exits.engine) if self.exits else nullcontext():
            self._attack()
            with self._measured("checks"):
                self.probes.finish()
            for self.eps in settings.radii[1:]:
                with self._measured("reused"):
                    self.is_fooled = torch.zeros_like(self.is_fooled)
                    context.shrink_radius(self.eps)
                self._attack()
        return list(self._results(chunks))

    def _attack(self) -> None:
        planned = [stage for attack in self.settings.attacks for stage in self._stages_of(attack)]
        follows_gradients = False
        for stage in stages.with_distinct_names(planned, _BOOKKEEPING):
            with self._measured(stage.name):
                stage.run()
            self.probes.note(stage.kind, self.done[-1].fooled, follows_gradients)
            follows_gradients |= stage.kind == "gradient"

    def _stages_of(self, attack: Attack) -> list[PlannedStage]:
        context, name, kind = self.context, stages.name_of(attack), stages.kind_of(attack)
        if attack == stages.DEFAULT and self.settings.protocol == "schedule":
            return Schedule(context, self.exits, self.probes.has_gradients).stages()
        if attack in (stages.DEFAULT, "autoattack"):
            return stages.standard_stages(context)
        if isinstance(attack, str) and attack in stages.SEARCHES:
            return [PlannedStage(name, kind, partial(stages.SEARCHES[attack], context))]

        def run() -> None:
            has_strayed = run_outside(
                name, stages.function_of(attack), context, self.settings, self.eps
            )
            if callable(attack):  # Our minimal-norm attacks are known to need cutting back.
                self.probes.flag("strayed", has_strayed)

        return [PlannedStage(name, kind, run)]

    @contextmanager
    def _measured(self, name: str) -> Iterator[None]:
        label = name if len(self.settings.radii) == 1 else f"eps {self.eps:.3g}, {name}"
        self.announce(label, int(self.is_fooled.sum()))
        started, passes = time.perf_counter(), self._passes()
        yield
        before, self.is_fooled = self.is_fooled, self.context.findings.distances <= self.eps
        cost = time.perf_counter() - started, self._passes() - passes
        self.done.append(_Done(self.eps, name, *cost, self.is_fooled & ~before))

    def _passes(self) -> int:
        return sum(each.engine.sample_passes for each in (self.context, self.exits) if each)

    def _results(self, chunks: list[Chunk]) -> Iterator[ChunkResult]:
        """Each chunk gets its own samples, and its share of the costs."""
        context, total = self.context, len(self.context.samples)
        found_by: list[str | None] = [None] * total
        for stage in (stage for stage in self.done if stage.name != "reused"):
            for sample in stage.fooled.nonzero()[:, 0].tolist():
                found_by[sample] = stage.name
        distances = zip(context.findings.distances.tolist(), found_by, strict=True)
        columns: dict[str, list[Any]] = {
            "label": context.labels.tolist(),
            "clean_prediction": context.clean_predictions.tolist(),
            "adversarial_prediction": context.findings.predictions.tolist(),
            "distance": [distance if stage else None for distance, stage in distances],
            "stage": found_by,
        }
        images = {"images": context.region.inputs, "adversarial": context.findings.examples}
        end = 0
        for chunk in chunks:
            start, end = end, end + len(chunk.y)
            record = {
                "first_index": chunk.first_index,
                "samples": {name: column[start:end] for name, column in columns.items()},
                "stages": [
                    {
                        "eps": stage.eps,
                        "name": stage.name,
                        "fooled": int(stage.fooled[start:end].sum()),
                        "seconds": stage.seconds * (end - start) / total,
                        "passes": stage.passes * end // total - stage.passes * start // total,
                    }
                    for stage in self.done
                ],
                "evidence": {
                    name: int(flags[start:end].sum())
                    for name, flags in self.probes.evidence.items()
                },
            }
            kept = int(min(self.settings.examples_kept - chunk.first_index, end - start))
            examples = {
                name: rows[start : start + kept]
                .to("cpu", chunk.x.dtype, copy=True)
                .view(kept, *chunk.x.shape[1:])
                for name, rows in (images.items() if kept > 0 else ())
            }
            yield ChunkResult(record, examples)
