"""The options of `rk.fit`. Each is declared here alone."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from robustkernels._utils.checks import check_choice, check_counts
from robustkernels._utils.files import Location
from robustkernels._utils.settings import setting
from robustkernels.training.adversaries.adversary import Adversary
from robustkernels.training.loop.acceleration import PrecisionName
from robustkernels.training.loop.state import Epoch
from robustkernels.training.loop.validation import Validation
from robustkernels.training.methods.classification import Standard
from robustkernels.training.methods.method import Method

_MOST = dict(epochs=10**6, batch_size=10**9, workers=256)
_NO_PLATEAU = "a scheduler steps after every batch, with no score: step this one in on_epoch"


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """A resumed run must share all but those with `compare=False`.

    Args:
        method: ``Standard()`` unless given.
        epochs: passes over the data.
        batch_size: over all ranks. A ``DataLoader`` keeps its own.
        lr: the highest learning rate. Without a recipe it is Adam's, and 1e-3 unless given.
        schedule: cosine, triangular, constant, or the fractions of the run at which the rate falls
            tenfold. By default Adam follows a cosine, and your own optimizer keeps its rate.
        optimizer: replaces Adam.
        scheduler: your own schedule for ``optimizer``, stepped after every batch.
        augment: applied to each training batch on the device, such as ``rk.data.Augment``.
        eps_ramp: the fraction of the run over which the attack's radius grows from 0.
        ema: the decay of a weight average, such as 0.999, which is then validated and saved.
        validation: how many images to hold out, or in Python the data to score after each epoch.
            By default a tenth is held out, at most 1,000, of a set of 500 or more.
        keep: whether the model ends with its "best" weights on the validation data, or its "last".
        stop_on_overfitting: stop, and not only warn, at catastrophic overfitting.
        on_epoch: called on each rank with an epoch's record and the validated model, in eval mode.
            A resumed run may repeat a call but never skips one.
        out: a folder for last.safetensors, best.safetensors and metrics.jsonl.
        resume: go on from the last checkpoint in ``out``, if there is one.
        checkpoint_seconds: how often to save within an epoch. Each epoch's end is saved too.
        precision: "auto" is bfloat16 on a GPU that has it, and else float32.
        channels_last: train in that layout where it pays and the model accepts it.
        compile: run each update's passes under ``torch.compile``.
        replay: run each batch's attack and passes as a CUDA graph, captured once for the run.
        workers: processes that load a ``Dataset`` or an image folder. By default a few decode
            image files for a GPU.
        distributed: train together with the other ranks, under torchrun or in a process group.
        seed: fixes the batch order, augmentation, dropout and attack noise.
        progress: whether to show a progress bar, or its label.
    """

    method: Method = field(default_factory=Standard)
    epochs: int
    batch_size: int = 128
    lr: float | None = None
    schedule: str | Sequence[float] | None = None
    optimizer: Optimizer | None = None
    scheduler: LRScheduler | None = None
    augment: Callable[[Tensor], Tensor] | None = None
    eps_ramp: float = 0.0
    ema: float = 0.0
    validation: Validation = setting("auto", flag=int)
    keep: Literal["best", "last"] = setting("best", compare=False, flag=None)
    stop_on_overfitting: bool = setting(False, compare=False)
    on_epoch: Callable[[Epoch, nn.Module], object] | None = setting(None, compare=False)
    out: Location | None = setting(None, compare=False, flag=None)
    resume: bool = setting(False, compare=False, flag=None)
    checkpoint_seconds: float = setting(60.0, compare=False)
    precision: torch.dtype | PrecisionName = setting("auto", compare=False)
    channels_last: bool = setting(True, compare=False)
    compile: bool = setting(False, compare=False)
    replay: bool = setting(False, compare=False)
    workers: int | None = setting(None, compare=False)
    distributed: bool = setting(True, compare=False, flag=None)
    seed: int = 0
    progress: bool | str = setting(True, compare=False, flag=None)

    def __post_init__(self) -> None:
        check_counts("fit", 1, epochs=self.epochs, batch_size=self.batch_size)
        check_counts("fit", 0, workers=self.workers or 0)
        for name, most in _MOST.items():
            if getattr(self, name) is None:
                continue
            if getattr(self, name) > most:
                raise ValueError(f"fit: {name} is at most {most:,}, not {getattr(self, name):,}")
            vars(self)[name] = int(getattr(self, name))  # It may be NumPy's.
        check_choice("fit", "keep", self.keep, ("best", "last"))
        if not isinstance(self.method, Method):
            raise TypeError(f"fit: method must be a Method instance, not {self.method!r}")
        has_adversary = isinstance(self.method.attack, Adversary)
        for is_wrong, message in (
            (not 0 <= self.eps_ramp <= 1, f"eps_ramp must be from 0 to 1, not {self.eps_ramp}"),
            (
                self.eps_ramp and not has_adversary,
                "eps_ramp needs a method with an attack like PGD",
            ),
            (not 0 <= self.ema < 1, f"ema must be from 0 to below 1, not {self.ema}"),
            (isinstance(self.scheduler, ReduceLROnPlateau), _NO_PLATEAU),
            (not self.checkpoint_seconds >= 0, "checkpoint_seconds must not be negative"),
            (self.resume and self.out is None, "resume needs out, the folder of the run"),
            (self.scheduler and self.schedule is not None, "pass schedule or scheduler, not both"),
            (self.optimizer and self.lr is not None, "pass lr or optimizer, not both"),
        ):
            if is_wrong:
                raise ValueError(f"fit: {message}")
        if self.scheduler and self.scheduler.optimizer is not self.optimizer:
            raise ValueError("fit: pass the scheduler's own optimizer with it")
