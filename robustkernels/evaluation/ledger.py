"""What each stage did to each sample of a pool, and from that the result of each chunk."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustkernels.attacks import AttackContext
from robustkernels.evaluation.chunks import Chunk, ChunkResult
from robustkernels.evaluation.random_models import RandomContext


class _Entry(NamedTuple):
    eps: float | None
    name: str
    seconds: float
    passes: int
    fooled: Tensor  # By how much each sample's error rose: 0 or 1, unless the model is random.


class Ledger:
    def __init__(self, labels: Tensor) -> None:
        self.labels = labels  # The true ones, also in a targeted evaluation.
        self.errors = torch.zeros(len(labels), dtype=torch.float64, device="cpu")
        self._distances = torch.full_like(self.errors, math.inf)
        self._entries: list[_Entry] = []
        self._found_by: list[str | None] = [None] * len(labels)

    @property
    def last_fooled(self) -> Tensor:
        return self._entries[-1].fooled > 0.5

    def begin_radius(self) -> None:
        self.errors = torch.zeros_like(self.errors)

    def enter(
        self, context: AttackContext, eps: float | None, name: str, seconds: float, passes: int
    ) -> None:
        distances, before = context.findings.distances, self.errors
        if isinstance(context, RandomContext):
            self.errors = context.errors.clone()
        else:
            is_fooled = distances.isfinite() if eps is None else distances <= eps
            self.errors = (is_fooled | (context.clean_predictions != self.labels).cpu()).double()
        self._entries.append(_Entry(eps, name, seconds, passes, self.errors - before))
        # Tightening only shortens what another stage found.
        for sample in (distances != self._distances).nonzero()[:, 0].tolist():
            if name != "tighten":
                self._found_by[sample] = name
        self._distances = distances.clone()

    def close(self, context: AttackContext, evidence: dict[str, Tensor]) -> None:
        is_random = isinstance(context, RandomContext)
        found = context.summary() if isinstance(context, RandomContext) else context.findings
        distances = [d if d < math.inf else None for d in found.distances.tolist()]
        found_by = zip(distances, self._found_by, strict=True)
        self._columns: dict[str, list[Any]] = {
            "label": self.labels.tolist(),
            "clean_prediction": context.clean_predictions.tolist(),
            "adversarial_prediction": found.predictions.tolist(),
            "distance": distances,
            "stage": [None if d is None else stage if d else "clean" for d, stage in found_by],
        }
        if context.targeted:
            self._columns["target"] = context.labels.tolist()
        # [clean and each radius from the smallest up, draws, B]
        self._are_right = None
        if isinstance(context, RandomContext):
            self._are_right = torch.stack(
                [context.are_right[0], *context.are_right[:0:-1]]
            ).double()
            self._columns["expected_accuracy"] = self._are_right.mean(1).T.tolist()
        self._evidence = evidence | {"expected": torch.full(self.errors.shape, is_random)}
        self._images = {"images": context.region.inputs, "adversarial": found.examples}

    def results(self, chunks: list[Chunk], examples_kept: float) -> Iterator[ChunkResult]:
        """Each chunk gets its own samples, and its share of the costs."""
        total, end = len(self.labels), 0
        for chunk in chunks:
            start, end = end, end + len(chunk.y)
            stages = [
                {
                    "eps": entry.eps,
                    "name": entry.name,
                    "fooled": float(entry.fooled[start:end].sum()),
                    "seconds": entry.seconds * (end - start) / total,
                    "passes": entry.passes * end // total - entry.passes * start // total,
                }
                for entry in self._entries
            ]
            record: dict[str, Any] = {
                "first_index": chunk.first_index,
                "samples": {name: column[start:end] for name, column in self._columns.items()},
                "stages": stages,
                "evidence": {
                    name: int(flags[start:end].sum()) for name, flags in self._evidence.items()
                },
            }
            if self._are_right is not None:  # Of the expected number of right answers.
                counts = self._are_right[:, :, start:end].sum(2)
                record["draw_variance"] = float(counts.var(1).max()) / counts.shape[1]
            kept = int(min(examples_kept - chunk.first_index, end - start))
            examples = {
                name: rows[start : start + kept]
                .to("cpu", chunk.x.dtype, copy=True)
                .view(chunk.x[:kept].shape)
                for name, rows in (self._images.items() if kept > 0 else ())
            }
            yield ChunkResult(record, examples)
