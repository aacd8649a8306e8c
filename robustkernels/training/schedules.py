"""Optimizers and learning-rate schedules by name."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from robustkernels._utils.modules import device_of

OPTIMIZERS: dict[str, Callable[..., Optimizer]] = {
    "adam": torch.optim.Adam,
    "sgd": partial(torch.optim.SGD, momentum=0.9),
}


def make_optimizer(model: nn.Module, name: str, lr: float, weight_decay: float = 0.0) -> Optimizer:
    if not 0 < lr < math.inf:
        raise ValueError(f"lr must be positive and finite, not {lr}")
    fused = device_of(model).type in ("cpu", "cuda")
    return OPTIMIZERS[name](model.parameters(), lr, weight_decay=weight_decay, fused=fused)


def make_scheduler(optimizer: Optimizer, schedule: str | Sequence[float], batches: int) -> LambdaLR:
    """For a run of ``batches``. A sequence holds the fractions of it at which lr falls tenfold."""
    shape = _shape(schedule)
    return LambdaLR(optimizer, lambda step: shape(min(step + 0.5, batches) / batches))


def _shape(schedule: str | Sequence[float]) -> Callable[[float], float]:
    if schedule == "cosine":
        return lambda done: (1 + math.cos(math.pi * done)) / 2
    if schedule == "triangular":
        return lambda done: 1 - abs(2 * done - 1)
    drops = () if schedule == "constant" else schedule
    if isinstance(drops, str) or not all(0 < drop < 1 for drop in drops):
        raise ValueError(
            "schedule must be 'cosine', 'triangular', 'constant', or the fractions of the run, "
            f"between 0 and 1, at which the rate falls tenfold; not {schedule!r}"
        )
    return lambda done: 0.1 ** sum(done > drop for drop in drops)
