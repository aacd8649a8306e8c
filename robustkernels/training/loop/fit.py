"""`rk.fit`: puts a run together."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from robustkernels._utils.distributed import joined_ranks
from robustkernels._utils.modules import device_of
from robustkernels._utils.seeds import seed_for, seeded
from robustkernels._utils.settings import with_keywords_of
from robustkernels.data import Data
from robustkernels.engine.layout import channels_last_pays
from robustkernels.training.averaging import WeightAverage
from robustkernels.training.loop import acceleration
from robustkernels.training.loop.folder import RunFolder
from robustkernels.training.loop.frozen import frozen_layers, in_train_mode, leave_in_eval_mode
from robustkernels.training.loop.options import FitOptions
from robustkernels.training.loop.parallel import in_parallel
from robustkernels.training.loop.run_identity import RunIdentity
from robustkernels.training.loop.setup import Setup
from robustkernels.training.loop.state import Epoch, State
from robustkernels.training.loop.training_loop import TrainingLoop
from robustkernels.training.loop.undo import Undo
from robustkernels.training.methods.passes import parallel_wrapper
from robustkernels.training.schedules import make_scheduler


@with_keywords_of(FitOptions)
def fit(model: nn.Module, data: Data, **options: Any) -> list[Epoch]:
    """Train ``model`` in place, on the device that it is on, and leave it in eval mode.

    A call that is refused changes no weight and no file.

    Args:
        model: any classifier.
        data: ``(images, labels)``, a ``Dataset``, a ``DataLoader`` or a list of batches.
        options: the fields of ``FitOptions``.

    Raises:
        FloatingPointError: the loss or a weight is no longer finite.
        FileExistsError: ``out`` holds another run.
    """
    chosen = FitOptions(**{k: v for k, v in options.items() if v is not None or k != "method"})
    device = device_of(model) if isinstance(model, nn.Module) else torch.device("cpu")
    with joined_ranks(chosen.distributed, "fit", option="distributed", may_go_alone=False) as ranks:
        # With a seed each, the ranks would draw overlapping parts of each batch.
        chosen = replace(chosen, seed=ranks.gather(chosen.seed)[0])
        with seeded(seed_for(chosen.seed, "setup"), device), torch.enable_grad():
            with ranks.failing_together():
                setup = Setup(model, data, chosen, ranks)
            setup.check_ranks_agree()
            return _train(model, setup)


def _train(model: nn.Module, setup: Setup) -> list[Epoch]:
    options, network, optimizer = setup.options, setup.network, setup.optimizer
    frozen, folder = frozen_layers(network, optimizer), None
    acceleration.reuse_freed_memory()
    with ExitStack() as stack:
        undo = stack.enter_context(Undo(network, options.method, optimizer, options.scheduler))
        with setup.ranks.failing_together():
            scheduler = options.scheduler
            if setup.schedule is not None:
                batches = options.epochs * len(setup.loader)
                scheduler = make_scheduler(optimizer, setup.schedule, batches)
            if options.out is not None:
                folder = RunFolder(options.out, RunIdentity(setup), setup.ranks)
            options.method.prepare(network)
        pays = channels_last_pays(setup.device, setup.half or setup.example.dtype)
        if options.channels_last and pays and parallel_wrapper(model) is None:
            stack.enter_context(acceleration.in_channels_last(network, optimizer, setup.example))
        stack.enter_context(in_train_mode(model, frozen))
        wrapped = stack.enter_context(in_parallel(model, setup.ranks, setup.example))
        scaler = acceleration.loss_scaler(optimizer, setup.device, setup.half)
        average = WeightAverage(network, options.ema) if options.ema else None
        state = State(network, options.method, optimizer, scheduler, scaler, average)
        if folder:
            stack.enter_context(folder.opened(state, options.resume, lambda: undo.has_begun))
        TrainingLoop(wrapped, setup, state, folder, undo).run()
    for name in ("class_names", "preprocessing"):  # For `evaluate`, and for later checkpoints.
        value, held = getattr(setup.loader.source, name), getattr(network, name, None)
        if value and isinstance(held, list | tuple | dict | None):
            vars(network)[name] = value
    optimizer.zero_grad()
    leave_in_eval_mode(model, frozen)
    return state.history
