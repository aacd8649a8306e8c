"""Everything about a run that changes as it goes."""

from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from robustkernels.training.averaging import WeightAverage
from robustkernels.training.loop.acceleration import match_layouts


@dataclass(frozen=True)
class Epoch:
    """What ``fit`` records of one pass over the data. The accuracies are on the validation data."""

    epoch: int
    loss: float
    lr: float  # After the last batch.
    eps: float | None  # Of the last batch's attack.
    images: int
    seconds: float  # Without validation and checkpoints.
    data_seconds: float  # The part of them spent on fetching and augmenting batches.
    validation_accuracy: float | None
    robust_accuracy: float | None
    one_step_accuracy: float | None
    catastrophic_overfitting: bool
    best: bool  # So far.


@dataclass
class Tally:
    """Sums over the batches so far of the present epoch."""

    batches: int = 0
    images: int = 0
    loss: float = 0.0
    seconds: float = 0.0
    data_seconds: float = 0.0


@dataclass
class State:
    model: nn.Module
    optimizer: Optimizer
    scheduler: LRScheduler | None
    scaler: torch.amp.GradScaler
    average: WeightAverage | None
    history: list[Epoch] = field(default_factory=list)
    tally: Tally = field(default_factory=Tally)
    best_weights: dict[str, Tensor] | None = None

    @property
    def product(self) -> nn.Module:
        """The model that is validated and saved."""
        return self.average.model if self.average else self.model

    def is_finite(self) -> bool:
        # A buffer may be infinite by design, as an attention mask is.
        buffers = [b for name, b in self.model.named_buffers() if "running_" in name]
        checks = [tensor.isfinite().all() for tensor in (*self.model.parameters(), *buffers)]
        return bool(torch.stack(checks).all())

    def keep_as_best(self) -> None:
        weights = self.product.state_dict().items()
        self.best_weights = {name: tensor.to("cpu", copy=True) for name, tensor in weights}

    def besides_product(self) -> dict[str, Any]:
        return {
            "history": [asdict(epoch) for epoch in self.history],
            "tally": asdict(self.tally),
            "optimizer": self.optimizer.state_dict(),
            "scheduler": self.scheduler and self.scheduler.state_dict(),
            "scaler": self.scaler.state_dict(),
            "unaveraged": self.average and self.model.state_dict(),
            "averaged_updates": self.average and self.average.updates,
            "best": self.best_weights,
        }

    def restore(self, product: dict[str, Tensor], saved: dict[str, Any]) -> None:
        self.product.load_state_dict(product)
        self.history = [Epoch(**epoch) for epoch in saved["history"]]
        self.tally, self.best_weights = Tally(**saved["tally"]), saved["best"]
        self.optimizer.load_state_dict(saved["optimizer"])
        match_layouts(self.optimizer)
        if self.scheduler:
            self.scheduler.load_state_dict(saved["scheduler"])
        if saved["scaler"]:
            self.scaler.load_state_dict(saved["scaler"])
        if self.average:
            self.model.load_state_dict(saved["unaveraged"])
            self.average.updates = saved["averaged_updates"]
