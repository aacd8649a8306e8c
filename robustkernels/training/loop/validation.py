"""Holds data out, and scores the model on it after each epoch."""

from functools import partial
from itertools import islice
from typing import Any, Literal, NamedTuple

import torch
from torch import nn
from torch.utils.data import random_split

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.modules import device_of
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels.attacks import fgsm, pgd
from robustkernels.data import Data, ImageSet, as_batches
from robustkernels.training.adversaries.adversary import Adversary, Attack
from robustkernels.training.loop.feed import Source, as_source, is_indexed
from robustkernels.training.metrics import count_right

Validation = Data | int | Literal["auto"] | None

_LEAST_TO_SPLIT, _MOST_HELD_OUT = 500, 1000
_PGD_STEPS = 20
_BATCH_SIZE = 250
_OVERFITTING_GAP = 0.3


def hold_out(
    data: Data, validation: Validation, device: torch.device
) -> tuple[Source, Source | None]:
    """What to train on, and what to validate on. The split is the same whatever the run's seed."""
    source: Any = as_source(data, device)
    if isinstance(validation, str) and validation == "auto":
        size = len(source) if is_indexed(source) else 0
        validation = min(size // 10, _MOST_HELD_OUT) if size >= _LEAST_TO_SPLIT else 0
    if isinstance(validation, str | float | bool):
        raise TypeError(
            f"fit: validation must be data, a number of images, 'auto' or None, not {validation!r}"
        )
    if not isinstance(validation, int):
        return source, None if validation is None else as_source(validation, device)
    if not validation:
        return source, None
    if not is_indexed(source):
        raise ValueError(
            "fit: cannot hold images out of a loader or a stream; pass validation data"
        )
    if not 0 < validation < len(source):
        raise ValueError(
            f"fit: cannot hold {validation} of {len(source)} images out for validation"
        )
    if isinstance(source, ImageSet):
        return source.split(validation)
    sizes = [len(source) - validation, validation]
    rest, held_out = random_split(source, sizes, torch.Generator().manual_seed(0))
    return rest, held_out


class Scores(NamedTuple):
    clean: float | None = None
    robust: float | None = None
    one_step: float | None = None

    @property
    def shows_overfitting(self) -> bool:
        """Catastrophic overfitting: the model resists one gradient step, and not several."""
        if self.robust is None or self.one_step is None:
            return False
        return self.robust < min(self.one_step / 2, self.one_step - _OVERFITTING_GAP)


class Validator:
    """PGD and FGSM in the whole ball of the training ``attack``; if that is unknown, the attack."""

    def __init__(self, data: Source, attack: Attack | None, ranks: Ranks, seed: int) -> None:
        if is_indexed(data) and not len(data):  # type: ignore[arg-type]
            raise ValueError("fit: the validation data is empty")
        self._data, self._ranks, self._seed = data, ranks, seed
        self._attacks: list[Attack] = [] if attack is None else [attack]
        if isinstance(attack, Adversary):
            ball: Any = dict(
                eps=attack.largest_eps, norm=getattr(attack, "norm", "linf"), bounds=attack.bounds
            )
            several = partial(pgd, steps=_PGD_STEPS, stop_on_success=True, **ball)
            self._attacks = [several, partial(fgsm, **ball)]

    def __call__(self, model: nn.Module) -> Scores:
        device, ranks = device_of(model), self._ranks
        # The same noise in every epoch, so that scores differ only by the weights.
        with seeded(seed_for(self._seed, "validation"), device):
            batches: Any = as_batches(self._data, _BATCH_SIZE, shuffle=False, device=device)
            if is_indexed(self._data):
                batches = islice(batches, ranks.rank, None, ranks.count)
            seen, *right = ranks.sum(count_right(model, batches, self._attacks))
        if not seen:
            raise ValueError("fit: the validation data is empty")
        return Scores(*(count / seen for count in right))
