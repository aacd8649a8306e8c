"""Runs any one attack over a data set."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels.data import Data
from robustkernels.evaluation.stream import chunks, known_length

_NORMS = {"linf": math.inf, "l2": 2, "l1": 1}


@dataclass(frozen=True)
class AttackResult:
    labels: Tensor
    clean_predictions: Tensor
    predictions: Tensor
    distances: Tensor  # [n, norms]
    adversarial: Tensor | None = None

    @property
    def clean_accuracy(self) -> float:
        return float((self.clean_predictions == self.labels).double().mean())

    @property
    def accuracy(self) -> float:
        """The share that is right both before and after the attack."""
        return self.clean_accuracy - float(self._is_fooled().double().mean())

    def share_in(self, target: int) -> float:
        return float((self.predictions == target).double().mean())

    def medians(self) -> dict[str, float]:
        """Of the perturbations that turned a right answer wrong, in each norm."""
        fooled = self.distances[self._is_fooled()]
        return (
            dict(zip(_NORMS, fooled.quantile(0.5, 0).tolist(), strict=True)) if len(fooled) else {}
        )

    def _is_fooled(self) -> Tensor:
        return (self.clean_predictions == self.labels) & (self.predictions != self.labels)


def run_attack(
    model: Model,
    data: Data,
    attack: Callable[[Tensor, Tensor], Tensor],
    *,
    device: torch.device,
    batch_size: int,
    keep_examples: bool,
    progress: bool,
) -> AttackResult:
    """`model` must be in eval mode, and `data` not empty."""
    from tqdm.auto import tqdm

    parts = []
    with tqdm(desc="attack", total=known_length(data), unit="image", disable=not progress) as bar:
        for chunk in chunks(data, batch_size):
            x, y = chunk.x.to(device), chunk.y.to(device)
            x_adv = attack(x, y)
            shift = (x_adv - x).flatten(1).float()
            distances = torch.stack([shift.norm(order, dim=1) for order in _NORMS.values()], 1)
            with torch.no_grad():
                part = [y, model(x).argmax(1), model(x_adv).argmax(1), distances]
            parts.append([tensor.cpu() for tensor in part + [x_adv] * keep_examples])
            bar.update(len(y))
    return AttackResult(*(torch.cat(column) for column in zip(*parts, strict=True)))
