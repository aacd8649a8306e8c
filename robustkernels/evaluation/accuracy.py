"""Accuracy on clean inputs, and under any attack that is taken at its word."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels.data import Data, DataSource
from robustkernels.engine.classifier import Classifier

# From the model, a batch and its labels to the attacked batch, or to one for each of its strengths.
BatchAttack = Callable[[Any, Tensor, Tensor], Tensor | Iterable[Tensor]]

_MIXING = (
    "a sample's logits depend on the rest of its batch, so this figure holds only for this batch "
    "size and order. Pass batch_size=1 to score each sample alone"
)
_NORMS = {"linf": math.inf, "l2": 2, "l1": 1, "l0": 0}


@dataclass(frozen=True)
class Predictions:
    """For each sample. A model that returns NaN predicts no class, and is wrong."""

    labels: Tensor
    clean: Tensor
    attacked: Tensor  # [n, attacks]
    distances: Tensor  # [n, attacks, norms]
    examples: Tensor | None = None  # [n, attacks, ...]

    def correct_counts(self) -> list[int]:
        """How many are right, and then how many are right also after each attack."""
        is_right = torch.cat([self.clean[:, None], self.attacked], 1) == self.labels[:, None]
        return (is_right & is_right[:, :1]).sum(0).tolist()

    def medians(self) -> dict[str, float]:
        """In each norm, of the first attack's perturbations that turned a right answer wrong."""
        is_fooled = (self.clean == self.labels) & (self.attacked[:, 0] != self.labels)
        fooled = self.distances[is_fooled, 0]
        return (
            dict(zip(_NORMS, fooled.quantile(0.5, 0).tolist(), strict=True)) if len(fooled) else {}
        )


def run_attacks(
    model: Model,
    data: Data,
    attacks: Sequence[BatchAttack] = (),
    *,
    batch_size: int = 256,
    device: torch.device | None = None,
    keep_examples: bool = False,
    progress: bool | str = False,
    owner: str = "accuracy",
    checked: bool = True,
) -> Predictions:
    """What the model, in eval mode, predicts before and after each attack.

    `checked` matches the data's classes to the model's, and warns of a model that mixes samples.
    """
    from tqdm.auto import tqdm

    classifier = Classifier(model, owner)
    source, device = DataSource(data, classifier.dtype), device or classifier.device
    label = progress if isinstance(progress, str) else None
    parts: list[list[Tensor]] = []
    with (
        classifier.lent(),
        tqdm(desc=label, total=source.length, unit="image", disable=not progress) as bar,
    ):
        source = classifier.matched(source, device) if checked else source
        for batch in source.batches(batch_size, *source.loading_for(device)):
            x, y = (each.to(device) for each in batch)
            clean = classifier.predict(x)[1]
            classifier.check_labels(y)
            if checked and not parts and len(x) > 1 and classifier.mixes_samples(x):
                warnings.warn(f"{owner}: {_MIXING}", stacklevel=3)
            results = (attack(model, x.clone(), y) for attack in attacks)
            examples = [e.detach() for r in results for e in ([r] if isinstance(r, Tensor) else r)]
            stacked = torch.stack(examples, 1) if examples else x[:, None][:, :0]
            shifts = (stacked - x[:, None]).reshape(*stacked.shape[:2], x[0].numel()).float()
            predictions = torch.stack(
                [clean, *(classifier.predict(each)[1] for each in examples)], 1
            )
            distances = torch.stack([shifts.norm(order, dim=2) for order in _NORMS.values()], 2)
            part = [y, clean, predictions[:, 1:], distances] + [stacked] * keep_examples
            parts.append([tensor.cpu() for tensor in part])
            bar.update(len(y))
    if not parts:
        nothing = torch.zeros(0, dtype=torch.long, device="cpu")
        return Predictions(nothing, nothing, nothing.view(0, len(attacks)), nothing)
    return Predictions(*(torch.cat(column) for column in zip(*parts, strict=True)))


def accuracy(
    model: Model,
    data: Data,
    *,
    attack: Callable[[Any, Tensor, Tensor], Tensor] | None = None,
    batch_size: int = 256,
    progress: bool | str = False,
) -> float:
    """The fraction of the data that the model gets right, in eval mode.

    Args:
        model: any callable from a batch to class scores.
        data: whatever ``rk.data.DataSource`` takes.
        attack: ``attack(model, x, y)``. A sample then counts only if it is right before and after.
        batch_size: the most samples that the model sees at once.
        progress: whether to show a progress bar, or its label.
    """
    attacks = [] if attack is None else [attack]
    predictions = run_attacks(model, data, attacks, batch_size=batch_size, progress=progress)
    if not len(predictions.labels):
        raise ValueError("accuracy: data is empty")
    return predictions.correct_counts()[-1] / len(predictions.labels)
