"""For a model that mixes the samples of a batch, each chunk is attacked and scored as a whole."""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from robustkernels.attacks import AttackContext, apgd, pgd
from robustkernels.attacks.context import Findings

DEFAULT_ATTACKS: dict[str, Callable[..., Tensor]] = {
    "pgd": partial(pgd, steps=100),
    "apgd-ce": apgd,
    "apgd-t": partial(apgd, loss="dlr", rivals=9),
}


class WholeBatchContext(AttackContext):
    """Its findings are one batch, and the samples that the model gets wrong in that batch."""

    def __init__(self, plain: AttackContext, eps: float) -> None:
        super().__init__(plain.engine, plain.region, eps, plain.labels, False, plain.noise)

    def remaining(self) -> Tensor:
        return self.samples if self.is_remaining().any() else self.samples[:0]

    def verify_inputs(self, samples: Tensor, inputs: Tensor) -> Tensor:
        """Keeps the best of the present batch, the new one, and one that mixes their successes."""
        old, new = self.findings, self._scored(inputs)
        is_gained = (new.distances.isfinite() & old.distances.isinf()).to(samples.device)
        mixed = self._scored(torch.where(is_gained[:, None], new.examples, old.examples))
        self.findings = max(old, new, mixed, key=lambda each: int(each.distances.isfinite().sum()))
        return ~self.is_remaining()

    def _scored(self, inputs: Tensor) -> Findings:
        inputs, distances = self.region.strictly_inside(inputs, self._radii)
        predictions = self.engine.predict(inputs, self.samples)[1]
        # A sample that has not moved itself can be fooled by its neighbours.
        distances = distances.clamp_min(math.ulp(0.0))
        distances[(predictions == self.labels).cpu()] = math.inf
        distances[(self.clean_predictions != self.labels).cpu()] = 0
        return Findings(inputs, distances, predictions)
