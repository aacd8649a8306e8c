"""Tells a useful classifier from one that gives nearly every image the same class."""

import math
from collections.abc import Iterable
from itertools import chain
from typing import NamedTuple

import torch
from torch import nn

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.modules import device_of, in_mode
from robustkernels.data.conversion import Batch

# A useful model's balanced accuracy is at least this multiple of chance.
_USEFUL = 1.2
_STANDARD_ERRORS = 1.5
_SURELY_USEFUL = 0.9


class Skill(NamedTuple):
    """Balanced accuracy is the mean over the classes, so a constant answer scores `chance`."""

    balanced_accuracy: float = 1.0
    chance: float = 0.0
    standard_error: float = 0.0  # Of a random guess's balanced accuracy.

    @property
    def grade(self) -> int:
        """0 for no better than a constant answer, 1 for hardly better, and 2 for useful."""
        return sum(self.balanced_accuracy > factor * self.chance for factor in (1 + 1e-9, _USEFUL))

    @property
    def may_be_chance(self) -> bool:
        by_luck = min(self.chance + _STANDARD_ERRORS * self.standard_error, _SURELY_USEFUL)
        return self.grade < 2 or self.balanced_accuracy < by_luck


def measure_skill(model: nn.Module, batches: Iterable[Batch], ranks: Ranks) -> Skill:
    """On every rank's clean batches."""
    device, labels, right = device_of(model), [], []
    with in_mode(model, training=False), torch.no_grad():
        for x, y in batches:
            labels.append(y.cpu())
            right.append(labels[-1][model(x.to(device)).argmax(1).cpu() == labels[-1]])
    both = zip(*ranks.gather((labels, right)), strict=True)
    seen, hits = (torch.cat([torch.zeros(0).long(), *chain(*parts)]) for parts in both)
    classes, counts = seen.unique(return_counts=True)
    if len(classes) < 2:
        return Skill()
    recalls = hits.bincount(minlength=int(classes.max()) + 1)[classes] / counts.double()
    chance = 1 / len(classes)
    spread = math.sqrt(chance * (1 - chance) * float(counts.reciprocal().sum()))
    return Skill(float(recalls.mean()), chance, chance * spread)
