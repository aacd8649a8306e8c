"""Evaluates one chunk of the data, at every radius."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels.attacks.autoattack import STANDARD_STAGES
from robustkernels.attacks.engine import Engine
from robustkernels.attacks.search import Search
from robustkernels.evaluation.checks import Probes
from robustkernels.evaluation.exits import Exits
from robustkernels.evaluation.schedule import Schedule
from robustkernels.evaluation.settings import Settings


class ChunkResult(NamedTuple):
    record: dict[str, Any]  # JSON: "first_index", "samples", "stages" and "evidence".
    examples: dict[str, Tensor]  # "images" and "adversarial", if any are kept.


class ChunkRun:
    """Radii go from the largest down. A failed search is the costly kind, and this way a sample has
    at most one: what withstands a ball is not attacked in a smaller one.
    """

    def __init__(
        self,
        model: Model,
        engine: Engine,
        settings: Settings,
        first_index: int,
        announce: Callable[[str], object],
    ) -> None:
        self.model, self.settings, self.announce = model, settings, announce
        self.engines = [engine]
        self.stages: list[dict[str, Any]] = []
        self.found_by: list[str | None] = [None] * len(engine.problem.clean)
        self.eps = settings.radii[0]
        with self._measured("clean"):
            self.search = Search(
                engine, self.eps, settings.norm, settings.seed, first_index=first_index
            )
        self._credit("clean", torch.ones_like(self.search.is_standing()))

    def run(self) -> ChunkResult:
        search = self.search
        with self._measured("checks"):
            probes = Probes(search)
            exits = Exits.of(self.model, search) if self.settings.protocol == "schedule" else None
        self.engines += [exits.engine] if exits else []
        for eps in self.settings.radii:
            self.eps = eps
            is_first, was_standing = self.eps == self.settings.radii[0], search.is_standing()
            search.set_radius(self.eps)
            if not is_first:
                with self._measured("reused"):
                    search.retire(was_standing)
                self.stages[-1]["fooled"] = int((search.distances <= self.eps).sum())
            for name, stage in self._stages(exits, probes.has_gradients).items():
                before = search.is_standing()
                with self._measured(name):
                    stage()
                self._credit(name, before)
            if is_first:
                with self._measured("checks"):
                    probes.finish(self.found_by)
        return self._result(probes)

    def _stages(self, exits: Exits | None, has_gradients: bool) -> dict[str, Callable[[], object]]:
        if self.settings.protocol == "schedule":
            return Schedule(self.search, exits, has_gradients).stages()
        return {name: partial(stage, self.search) for name, stage in STANDARD_STAGES.items()}

    @contextmanager
    def _measured(self, name: str) -> Iterator[None]:
        self.announce(name if len(self.settings.radii) == 1 else f"eps {self.eps:.3g}, {name}")
        started, passes = time.perf_counter(), self._passes()
        yield
        cost = {"seconds": time.perf_counter() - started, "passes": self._passes() - passes}
        self.stages.append({"eps": self.eps, "name": name, "fooled": 0, **cost})

    def _passes(self) -> int:
        return sum(engine.sample_passes for engine in self.engines)

    def _credit(self, name: str, stood_before: Tensor) -> None:
        fallen = (stood_before & ~self.search.is_standing()).nonzero()[:, 0].tolist()
        self.stages[-1]["fooled"] = len(fallen)
        for sample in fallen:
            self.found_by[sample] = name

    def _result(self, probes: Probes) -> ChunkResult:
        search, problem = self.search, self.search.problem
        distances = zip(search.distances.tolist(), self.found_by, strict=True)
        samples = {
            "label": search.labels.tolist(),
            "clean_prediction": search.clean_logits.argmax(1).tolist(),
            "adversarial_prediction": search.predictions.tolist(),
            "distance": [distance if stage else None for distance, stage in distances],
            "stage": self.found_by,
        }
        record = {
            "first_index": search.first_index,
            "samples": samples,
            "stages": self.stages,
            "evidence": dict(probes.evidence),
        }
        kept = int(min(self.settings.keep_examples - search.first_index, len(self.found_by)))
        rows = {"images": problem.clean, "adversarial": search.examples} if kept > 0 else {}
        examples = {k: problem.result(v)[:kept].to("cpu", copy=True) for k, v in rows.items()}
        return ChunkResult(record, examples)
