"""The one training loop."""

import math
import time
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CosineAnnealingLR, LRScheduler

from robustkernels.data import Data, as_batches
from robustkernels.models.modes import in_mode
from robustkernels.models.seeding import seeded
from robustkernels.training.method import Method
from robustkernels.training.metrics import accuracy, device_of
from robustkernels.training.standard import Standard

_DEFAULT_RATE = 1e-3
# Reading the loss makes the host wait for an accelerator, so there it is read less often.
_BATCHES_PER_READ = 32


@dataclass(frozen=True)
class Epoch:
    """What ``fit`` records of one pass over the data."""

    loss: float
    seconds: float
    validation_accuracy: float | None


def fit(
    model: nn.Module,
    data: Data,
    *,
    method: Method | None = None,
    epochs: int,
    batch_size: int = 128,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    validation: Data | None = None,
    seed: int = 0,
    progress: bool | str = True,
) -> list[Epoch]:
    """Train ``model`` in place, on the device that it is on, and leave it in eval mode.

    Args:
        data: an ``ImageSet``, ``(images, labels)``, a ``Dataset`` or a ``DataLoader``.
        method: ``Standard()`` unless given.
        lr: where Adam's rate starts (1e-3 unless given); it falls to 0 along a cosine.
        optimizer: replaces Adam and its schedule.
        scheduler: a schedule for ``optimizer``, stepped after every batch.
        validation: data whose clean accuracy is recorded after each epoch.
        seed: fixes the batch order, dropout and attack noise. Torch's own RNG is left as it was.
        progress: whether to show a progress bar, or its label.

    Raises:
        FloatingPointError: the loss is no longer finite.
    """
    from tqdm.auto import tqdm

    method = Standard() if method is None else method
    if not isinstance(method, Method):
        raise TypeError(f"fit: method must be a Method instance, as Standard() is; got {method!r}")
    if epochs < 1:
        raise ValueError(f"fit: epochs must be at least 1, got {epochs}")
    device = device_of(model)
    batches = as_batches(data, batch_size, shuffle=True, device=device)
    if not len(batches):
        raise ValueError("fit: data is empty")
    steps = epochs * len(batches)
    optimizer, scheduler = _optimization(model, steps, lr, optimizer, scheduler)
    method.prepare(model)

    history = []
    label = progress if isinstance(progress, str) else type(method).__name__
    batches_per_read = 1 if device.type == "cpu" else _BATCHES_PER_READ
    bar = tqdm(desc=label, total=steps, unit="batch", disable=not progress)
    with bar, seeded(seed, device), in_mode(model, training=True), torch.enable_grad():
        for epoch in range(1, epochs + 1):
            started = time.perf_counter()
            total = torch.zeros((), device=device)
            for done, (x, y) in enumerate(batches, start=1):
                total += method.step(model, optimizer, x.to(device), y.to(device))
                if scheduler is not None:
                    scheduler.step()
                if done % batches_per_read == 0:
                    loss = _finite_mean(total, done, epoch)
                    bar.set_postfix_str(f"epoch {epoch}/{epochs}, loss {loss:.3f}", refresh=False)
                bar.update()
            loss = _finite_mean(total, done, epoch)
            seconds = time.perf_counter() - started
            held_out = None if validation is None else accuracy(model, validation)
            history.append(Epoch(loss, seconds, held_out))
    optimizer.zero_grad()
    model.eval()
    return history


def _optimization(
    model: nn.Module,
    steps: int,
    lr: float | None,
    optimizer: Optimizer | None,
    scheduler: LRScheduler | None,
) -> tuple[Optimizer, LRScheduler | None]:
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise ValueError("fit: pass the scheduler's own optimizer with it")
    if optimizer is None:
        adam = torch.optim.Adam(model.parameters(), _DEFAULT_RATE if lr is None else lr)
        return adam, CosineAnnealingLR(adam, steps)
    if lr is not None:
        raise ValueError("fit: pass lr or optimizer, not both: an optimizer has its own rate")
    return optimizer, scheduler


def _finite_mean(total: Tensor, batches: int, epoch: int) -> float:
    mean = total.item() / batches
    if not math.isfinite(mean):
        raise FloatingPointError(
            f"fit: the loss is {mean} by batch {batches} of epoch {epoch}; "
            "check the data for NaN, or lower the learning rate"
        )
    return mean
