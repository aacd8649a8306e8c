"""Holds data out, and scores the model on it after each epoch."""

from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import nn

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.modules import device_of
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels.attacks import fgsm, pgd
from robustkernels.data import Data, DataSource, ImageSet
from robustkernels.evaluation.accuracy import run_attacks
from robustkernels.training.adversaries.adversary import Adversary, Attack
from robustkernels.training.loop.usefulness import Skill, skill_of
from robustkernels.training.methods.passes import logits_model

Validation = Data | int | Literal["auto"] | None

_LEAST_TO_SPLIT, _MOST_HELD_OUT = 500, 1000
_PGD_STEPS = 20
_OVERFITTING_GAP = 0.3


def hold_out(
    data: Data, validation: Validation, device: torch.device
) -> tuple[DataSource, DataSource | None]:
    """What to train on, and what to validate on. The split is the same whatever the run's seed."""
    source = DataSource(data).to(device)
    size = len(source.data) if source.is_indexed else 0
    if isinstance(validation, str) and validation == "auto":
        validation = min(size // 10, _MOST_HELD_OUT) if size >= _LEAST_TO_SPLIT else 0
    validation = int(validation) if isinstance(validation, np.integer) else validation
    if isinstance(validation, str | float | bool):
        raise TypeError(
            f"fit: validation must be data, a number of images, 'auto' or None, not {validation!r}"
        )
    if validation is not None and not isinstance(validation, int):
        # Its folders get the labels, and its files the preprocessing, of the training data.
        given, names = DataSource(validation, source.dtype).to(device), source.class_names
        return source, given.matched_to(source, len(names)) if names else given
    if not validation:
        return source, None
    if not source.is_indexed:
        raise ValueError(
            "fit: cannot hold images out of a loader or a stream; pass validation data"
        )
    if not 0 < validation < size:
        raise ValueError(f"fit: cannot hold {validation} of {size} images out for validation")
    if isinstance(source.data, ImageSet):
        return source.split(validation)
    # Stored runs held out the end of this order, where an ImageSet holds out its start.
    order = torch.randperm(size, generator=torch.Generator().manual_seed(0))
    return source.subset(order[:-validation]), source.subset(order[-validation:])


class Scores(NamedTuple):
    clean: float | None = None
    robust: float | None = None
    one_step: float | None = None
    skill: Skill = Skill()

    @property
    def merit(self) -> tuple[float, ...]:
        """What epochs are compared by. No attack can fool a constant answer, so that ranks last."""
        discount = self.skill.discount
        return self.skill.grade, discount * (self.robust or 0), discount * (self.clean or 0)

    @property
    def shows_overfitting(self) -> bool:
        """Catastrophic overfitting: the model resists one gradient step, and not several."""
        if self.robust is None or self.one_step is None:
            return False
        return self.robust < min(self.one_step / 2, self.one_step - _OVERFITTING_GAP)


class Validator:
    """PGD and FGSM in the whole ball of the training ``attack``; if that is unknown, the attack."""

    def __init__(
        self, data: DataSource, attack: Attack | None, batch_size: int, ranks: Ranks, seed: int
    ) -> None:
        if not data.is_repeatable:
            raise ValueError("fit: the validation data can be read only once; pass a list")
        if (example := next(data.batches(min(2, batch_size)), None)) is None:
            raise ValueError("fit: the validation data is empty")
        if data.is_indexed and ranks.count > 1:
            data = data.subset(torch.arange(len(data.data))[ranks.rank :: ranks.count])
        self.example, self.data, self._batch_size = example, data, batch_size
        self._ranks, self._seed = ranks, seed
        self._attacks: list[Attack] = [] if attack is None else [attack]
        if isinstance(attack, Adversary):
            ball = attack.threat
            several = partial(pgd, steps=_PGD_STEPS, stop_on_success=True, **ball)
            self._attacks = [several, partial(fgsm, **ball)]

    def __call__(self, model: nn.Module) -> Scores:
        device = device_of(model)
        # The same noise in every epoch, so that scores differ only by the weights.
        with seeded(seed_for(self._seed, "validation"), device), self._ranks.failing_together():
            model = logits_model(model, self.example[0].to(device))
            found = run_attacks(
                model,
                self.data,
                self._attacks,
                batch_size=self._batch_size,
                owner="fit",
                checked=False,  # Its labels are the training data's.
            )
        seen, *right = self._ranks.sum([len(found.labels), *found.correct_counts()])
        accuracies: list[Any] = [count / seen for count in right]
        return Scores(*accuracies)._replace(skill=skill_of(found, self._ranks))
