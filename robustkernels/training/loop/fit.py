"""`rk.fit`: puts a run together."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from robustkernels._utils.distributed import Ranks, joined_ranks
from robustkernels._utils.modules import device_of, in_mode, unwrap_model
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels._utils.settings import with_keywords_of
from robustkernels.data import Data, ImageSet
from robustkernels.engine.fast_copy import channels_last_pays
from robustkernels.engine.outputs import checked_scores
from robustkernels.training.adversaries.adversary import Adversary
from robustkernels.training.averaging import WeightAverage
from robustkernels.training.loop import acceleration
from robustkernels.training.loop.folder import RunFolder
from robustkernels.training.loop.loader import Loader
from robustkernels.training.loop.options import FitOptions
from robustkernels.training.loop.parallel import in_parallel
from robustkernels.training.loop.run_identity import RunIdentity
from robustkernels.training.loop.state import Epoch, State
from robustkernels.training.loop.training_loop import TrainingLoop
from robustkernels.training.loop.validation import Validator, hold_out
from robustkernels.training.methods.passes import parallel_wrapper
from robustkernels.training.schedules import make_optimizer, make_scheduler

_DEFAULT_RATE = 1e-3


@with_keywords_of(FitOptions)
def fit(model: nn.Module, data: Data, **options: Any) -> list[Epoch]:
    """Train ``model`` in place, on the device that it is on, and leave it in eval mode.

    Args:
        model: any classifier.
        data: ``(images, labels)``, a ``Dataset``, a ``DataLoader`` or a list of batches.
        options: the fields of ``FitOptions``.

    Raises:
        FloatingPointError: the loss or a weight is no longer finite.
        FileExistsError: ``out`` holds another run.
    """
    chosen = FitOptions(**{k: v for k, v in options.items() if v is not None or k != "method"})
    with (
        joined_ranks(chosen.distributed, "fit", option="distributed", may_go_alone=False) as ranks,
        seeded(seed_for(chosen.seed, "setup"), device_of(model)),
        torch.enable_grad(),
    ):
        return _train(model, data, chosen, ranks)


def _train(model: nn.Module, data: Data, options: FitOptions, ranks: Ranks) -> list[Epoch]:
    network, device, method = unwrap_model(model), device_of(model), options.method
    half = acceleration.autocast_type(options.precision, device)
    acceleration.reuse_freed_memory()
    source, held_out = hold_out(data, options.validation, device)
    loader = Loader(source, options.batch_size, ranks, options.seed, options.workers)
    validator = Validator(held_out, method.attack, ranks, options.seed) if held_out else None
    x = _rehearse(network, loader, options)

    optimizer, scheduler, schedule = options.optimizer, options.scheduler, options.schedule
    if optimizer is None:
        rate = _DEFAULT_RATE if options.lr is None else options.lr
        optimizer, schedule = make_optimizer(model, "adam", rate), schedule or "cosine"
    if schedule is not None:
        scheduler = make_scheduler(optimizer, schedule, options.epochs * len(loader))
    identity = RunIdentity(options, network, optimizer, schedule, loader, held_out)
    folder = None if options.out is None else RunFolder(options.out, identity, ranks)

    with ExitStack() as stack:
        method.prepare(model)
        pays = channels_last_pays(device, half or x.dtype)
        if options.channels_last and pays and parallel_wrapper(model) is None:
            stack.enter_context(acceleration.in_channels_last(network, optimizer, x))
        stack.enter_context(in_mode(model, training=True))
        wrapped = stack.enter_context(in_parallel(model, ranks))
        scaler = torch.amp.GradScaler(device.type, enabled=half == torch.float16)
        average = WeightAverage(network, options.ema) if options.ema else None
        state = State(network, method, optimizer, scheduler, scaler, average)
        if folder:
            stack.enter_context(folder.opened(state, options.resume))
        TrainingLoop(wrapped, options, state, loader, validator, folder, ranks).run()
        best = state.best_weights if options.keep == "best" else None
        network.load_state_dict(best or state.final_model.state_dict())
    optimizer.zero_grad()
    model.eval()
    return state.history


def _rehearse(model: nn.Module, loader: Loader, options: FitOptions) -> torch.Tensor:
    """Finds on two images, which it returns, what would fail late or on a GPU without a message."""
    x, y = (tensor[:2].to(device_of(model)) for tensor in loader.example())
    with in_mode(model, training=False), torch.no_grad():
        classes = checked_scores("fit", model(x), len(x)).shape[1]
    labels = loader.source.data.labels if isinstance(loader.source.data, ImageSet) else y
    least, most = torch.stack(labels.aminmax()).tolist()
    if least < 0 or most >= classes:
        raise ValueError(f"fit: labels span [{least}, {most}], but the model has {classes} classes")
    if isinstance(options.method.attack, Adversary):
        options.method.attack(model, x, y)  # At the whole radius, which a ramp reaches late.
    return x
