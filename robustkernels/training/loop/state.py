"""Everything about a run that changes as it goes."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from robustkernels._utils.modules import device_of
from robustkernels.training.averaging import WeightAverage
from robustkernels.training.loop.acceleration import match_layouts
from robustkernels.training.loop.packing import moved
from robustkernels.training.methods.method import Method


@dataclass(frozen=True)
class Epoch:
    """What ``fit`` records of one pass over the data.

    Args:
        epoch: its number, from 1.
        loss: the mean over its batches.
        lr: the rate after its last batch.
        eps: the radius of its last batch's attack.
        images: how many it trained on.
        seconds: its time, without validation and checkpoints.
        data_seconds: the part of that spent on fetching and augmenting batches.
        validation_accuracy: on the clean validation data.
        robust_accuracy: on that data under PGD.
        one_step_accuracy: on that data under FGSM.
        catastrophic_overfitting: whether it shows that failure.
        best: whether it is the best so far.
    """

    epoch: int
    loss: float
    lr: float
    eps: float | None
    images: int
    seconds: float
    data_seconds: float
    validation_accuracy: float | None
    robust_accuracy: float | None
    one_step_accuracy: float | None
    catastrophic_overfitting: bool
    best: bool


@dataclass
class EpochTotals:
    """Sums over the batches so far of the present epoch."""

    batches: int = 0
    images: int = 0
    loss: float = 0.0
    seconds: float = 0.0
    data_seconds: float = 0.0


@dataclass
class State:
    model: nn.Module
    method: Method
    optimizer: Optimizer
    scheduler: LRScheduler | None
    scaler: torch.amp.GradScaler
    average: WeightAverage | None
    history: list[Epoch] = field(default_factory=list)
    totals: EpochTotals = field(default_factory=EpochTotals)
    best_weights: dict[str, Tensor] | None = None
    best_score: tuple[float, ...] = ()

    @property
    def final_model(self) -> nn.Module:
        """The model that is validated and saved."""
        return self.average.model if self.average else self.model

    def is_finite(self) -> bool:
        # A buffer may be infinite by design, as an attention mask is.
        buffers = [b for name, b in self.model.named_buffers() if "running_" in name]
        checks = [tensor.isfinite().all() for tensor in (*self.model.parameters(), *buffers)]
        return bool(torch.stack(checks).all())

    def keep_as_best(self, score: tuple[float, ...]) -> None:
        self.best_score = score
        weights = self.final_model.state_dict().items()
        self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights}

    def state_dict(self) -> dict[str, Any]:
        """All but the weights of `final_model`."""
        return {
            "history": [asdict(epoch) for epoch in self.history],
            "tally": asdict(self.totals),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "unaveraged": self.average and self.model.state_dict(),
            "averaged_updates": self.average and self.average.updates,
            "method": self.method.state_dict(),
            "best": self.best_weights,
            "best_score": self.best_score,
        }

    def load_state_dict(self, weights: dict[str, Tensor], saved: dict[str, Any]) -> None:
        self.final_model.load_state_dict(weights)
        self.history = [Epoch(**epoch) for epoch in saved["history"]]
        self.totals, self.best_weights = EpochTotals(**saved["tally"]), saved["best"]
        self.best_score = saved.get("best_score") or _best_score_in_version_1(self.history)
        self.optimizer.load_state_dict(saved["optimizer"])
        match_layouts(self.optimizer)
        if self.scheduler:
            self.scheduler.load_state_dict(saved["scheduler"])
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        if saved.get("method"):
            self.method.load_state_dict(moved(saved["method"], device_of(self.model)))
        if self.average:
            self.model.load_state_dict(saved["unaveraged"])
            self.average.updates = saved["averaged_updates"]


def _best_score_in_version_1(history: list[Epoch]) -> tuple[float, ...]:
    """It kept no grade. An epoch that loses nothing to an attack gave a constant answer."""
    for epoch in (epoch for epoch in reversed(history) if epoch.best):
        robust, clean = epoch.robust_accuracy, epoch.validation_accuracy or 0
        return 0 if robust == clean < 1 else 2, robust or 0, clean
    return ()
