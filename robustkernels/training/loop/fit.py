"""`rk.fit`: checks its arguments, and puts a run together."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from robustkernels._utils.distributed import joined_ranks
from robustkernels._utils.files import Location
from robustkernels._utils.modules import device_of, in_mode
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels.data import Data, ImageSet
from robustkernels.engine.fast_copy import channels_last_pays
from robustkernels.engine.outputs import checked_scores
from robustkernels.training.adversaries.adversary import Adversary
from robustkernels.training.averaging import WeightAverage
from robustkernels.training.loop.acceleration import (
    Precision,
    accelerated,
    autocast_type,
    in_channels_last,
    reuse_freed_memory,
)
from robustkernels.training.loop.feed import Feed
from robustkernels.training.loop.folder import RunFolder
from robustkernels.training.loop.run import Run
from robustkernels.training.loop.state import Epoch, State
from robustkernels.training.loop.team import in_parallel
from robustkernels.training.loop.validation import Validation, Validator, hold_out
from robustkernels.training.methods.classification import Standard
from robustkernels.training.methods.method import Method, named
from robustkernels.training.methods.passes import bare, parallel_wrapper
from robustkernels.training.schedules import make_optimizer, make_scheduler

_DEFAULT_RATE = 1e-3


def fit(
    model: nn.Module,
    data: Data,
    *,
    method: Method | None = None,
    epochs: int,
    batch_size: int = 128,
    lr: float | None = None,
    schedule: str | Sequence[float] | None = None,
    optimizer: Optimizer | None = None,
    scheduler: LRScheduler | None = None,
    augment: Callable[[Tensor], Tensor] | None = None,
    eps_ramp: float = 0.0,
    ema: float = 0.0,
    validation: Validation = "auto",
    keep: Literal["best", "last"] = "best",
    stop_on_overfitting: bool = False,
    on_epoch: Callable[[Epoch, nn.Module], object] | None = None,
    out: Location | None = None,
    resume: bool = False,
    checkpoint_seconds: float = 60.0,
    precision: Precision = "auto",
    channels_last: bool = True,
    compile: bool = False,
    replay: bool = False,
    workers: int = 0,
    distributed: bool = True,
    seed: int = 0,
    progress: bool | str = True,
) -> list[Epoch]:
    """Train ``model`` in place, on the device that it is on, and leave it in eval mode.

    Args:
        data: an ``ImageSet``, ``(images, labels)``, a ``Dataset`` or a ``DataLoader``.
        method: ``Standard()`` unless given.
        batch_size: over all ranks. A ``DataLoader`` keeps its own.
        lr: Adam's rate, 1e-3 unless given.
        schedule: "cosine", "triangular", "constant", or the shares of the run at which the rate
            falls tenfold. By default Adam follows a cosine, and your own optimizer keeps its rate.
        optimizer: replaces Adam.
        scheduler: your own schedule for ``optimizer``, stepped after every batch.
        augment: applied to each training batch on the device, such as ``rk.data.Augment``.
        eps_ramp: the share of the run over which the attack's radius grows from 0.
        ema: the decay of a weight average, which is then what is validated, saved and returned.
        validation: data to score after each epoch, or how many images to hold out of ``data``.
            "auto" holds out a tenth, at most 1,000, of a set of 500 or more that can be indexed.
        keep: whether the model ends with its best weights on the validation data, or its last.
        stop_on_overfitting: stop, and not only warn, at catastrophic overfitting.
        on_epoch: called on each rank with an epoch's record and the validated model, in eval mode.
            That is before the checkpoint, so a resumed run may repeat a call but never skips one.
        out: a folder for last.safetensors, best.safetensors and metrics.jsonl.
        resume: go on from the last checkpoint in ``out``, if there is one.
        checkpoint_seconds: how often to save within an epoch. Each epoch's end is saved too.
        precision: "auto" is bfloat16 on a GPU that has it, and else float32.
        channels_last: train in that layout where it pays and the model accepts it.
        compile: run each update's passes under ``torch.compile``.
        replay: run the attack's passes, and compiled updates, as CUDA graphs. It has not yet run
            on a GPU.
        workers: processes that load a ``Dataset``.
        distributed: train together with the other ranks, under torchrun or in a process group.
        seed: fixes the batch order, augmentation, dropout and attack noise. The global generators
            are left as they were.
        progress: whether to show a progress bar, or its label.

    Raises:
        FloatingPointError: the loss or a weight is no longer finite.
        FileExistsError: ``out`` holds another run.
    """
    method = Standard() if method is None else method
    _check(method, epochs, eps_ramp, keep, checkpoint_seconds)
    if resume and out is None:
        raise ValueError("fit: resume needs out, the folder of the run")
    network, device = bare(model), device_of(model)
    half = autocast_type(precision, device)
    reuse_freed_memory()
    source, held_out = hold_out(data, validation, device)

    with ExitStack() as stack:
        ranks = stack.enter_context(
            joined_ranks(distributed, "fit", option="distributed", may_go_alone=False)
        )
        stack.enter_context(torch.enable_grad())
        stack.enter_context(seeded(seed_for(seed, "setup"), device))
        feed = Feed(source, batch_size, ranks, seed, workers)
        validator = None if held_out is None else Validator(held_out, method.attack, ranks, seed)
        optimizer, scheduler, rates = _optimization(
            model, epochs * len(feed), lr, schedule, optimizer, scheduler
        )
        method.prepare(model)
        x, y = (tensor[:2].to(device) for tensor in feed.example())
        _rehearse(network, method, x, y, source.labels if isinstance(source, ImageSet) else y)
        pays = channels_last_pays(device, half or x.dtype)
        if channels_last and pays and parallel_wrapper(model) is None:
            stack.enter_context(in_channels_last(network, optimizer, x))
        stack.enter_context(in_mode(model, training=True))
        wrapped = stack.enter_context(in_parallel(model, ranks))

        scaler = torch.amp.GradScaler(device.type, enabled=half == torch.float16)
        average = WeightAverage(network, ema) if ema else None
        state, folder = State(network, optimizer, scheduler, scaler, average), None
        if out is not None:
            settings = rates | dict(method=repr(method), data=feed.fingerprint(), epochs=epochs)
            settings |= dict(augment=named(augment), eps_ramp=eps_ramp, ema=ema, seed=seed)
            folder = RunFolder(out, settings | dict(validated=validator is not None), ranks)
            stack.enter_context(folder.opened(state, resume))
        Run(
            model=wrapped,
            method=accelerated(method, device, half, compile, replay),
            state=state,
            feed=feed,
            augment=augment,
            validator=validator,
            folder=folder,
            ranks=ranks,
            device=device,
            half=half,
            epochs=epochs,
            eps_ramp=eps_ramp,
            seed=seed,
            checkpoint_seconds=checkpoint_seconds,
            stop_on_overfitting=stop_on_overfitting,
            on_epoch=on_epoch,
        ).finish(progress if isinstance(progress, str) else type(method).__name__, bool(progress))
        best = state.best_weights if keep == "best" else None
        network.load_state_dict(best or state.product.state_dict())
    optimizer.zero_grad()
    model.eval()
    return state.history


def _check(method: Method, epochs: int, eps_ramp: float, keep: str, seconds: float) -> None:
    if not isinstance(method, Method):
        raise TypeError(f"fit: method must be a Method instance, as Standard() is; got {method!r}")
    if not isinstance(epochs, int) or epochs < 1:
        raise ValueError(f"fit: epochs must be at least 1, and whole; got {epochs}")
    if not 0 <= eps_ramp <= 1:
        raise ValueError(f"fit: eps_ramp is a share of the run, from 0 to 1; got {eps_ramp}")
    if eps_ramp and not isinstance(method.attack, Adversary):
        raise ValueError(
            "fit: eps_ramp needs a method with an attack from rk.training, such as PGD"
        )
    if keep not in ("best", "last"):
        raise ValueError(f"fit: keep must be 'best' or 'last', not {keep!r}")
    if not seconds >= 0:
        raise ValueError(f"fit: checkpoint_seconds must not be negative, got {seconds}")


def _rehearse(model: nn.Module, method: Method, x: Tensor, y: Tensor, labels: Tensor) -> None:
    """Finds on two images what would otherwise fail late, or on a GPU without a message."""
    with in_mode(model, training=False), torch.no_grad():
        classes = checked_scores("fit", model(x), len(x)).shape[1]
    least, most = torch.stack(labels.aminmax()).tolist()
    if least < 0 or most >= classes:
        raise ValueError(f"fit: labels span [{least}, {most}], but the model has {classes} classes")
    if isinstance(method.attack, Adversary):
        method.attack(model, x, y)  # At the whole radius, which a ramp reaches late.


def _optimization(
    model: nn.Module,
    batches: int,
    lr: float | None,
    schedule: str | Sequence[float] | None,
    optimizer: Optimizer | None,
    scheduler: LRScheduler | None,
) -> tuple[Optimizer, LRScheduler | None, dict[str, Any]]:
    """Also returns what a resumed run must share with the saved one."""
    if scheduler is not None and scheduler.optimizer is not optimizer:
        raise ValueError("fit: pass the scheduler's own optimizer with it")
    if scheduler is not None and schedule is not None:
        raise ValueError("fit: pass schedule or scheduler, not both")
    if optimizer is None:
        optimizer = make_optimizer(model, "adam", _DEFAULT_RATE if lr is None else lr)
        schedule = "cosine" if schedule is None else schedule
    elif lr is not None:
        raise ValueError("fit: pass lr or optimizer, not both: an optimizer has its own rate")
    if schedule is not None:
        scheduler = make_scheduler(optimizer, schedule, batches)
    rates = [float(group.get("initial_lr", group["lr"])) for group in optimizer.param_groups]
    settings = dict(optimizer=named(optimizer), lr=rates, schedule=schedule or named(scheduler))
    decays = [group.get("weight_decay") for group in optimizer.param_groups]
    return optimizer, scheduler, settings | dict(weight_decay=decays)
