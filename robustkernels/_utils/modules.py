"""Wrappers, modes and devices of torch modules."""

import copy
import itertools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn

from robustkernels._utils.torch_private import compiled_original, has_hooks

Model = Callable[[Tensor], Any]
Wrapped = TypeVar("Wrapped", bound=Callable[..., Any])

SET_APART = "_is_set_apart"  # An attribute of the layers that a user keeps in eval mode for `fit`.


def unwrap_model(model: Wrapped) -> Wrapped:
    """The module inside DataParallel, DistributedDataParallel or torch.compile.

    A wrapper with hooks of its own stays, as they are part of what the model computes.
    """
    inner: Any = model
    while isinstance(inner, nn.Module) and not has_hooks(inner):
        if isinstance(inner, nn.DataParallel | nn.parallel.DistributedDataParallel):
            inner = inner.module
        elif (original := compiled_original(inner)) is not None:
            inner = original
        else:
            break
    return cast(Wrapped, inner)


def copy_model(model: nn.Module) -> nn.Module:
    """A deep copy, also where a layer holds a computed tensor, as under weight normalisation."""
    held = (value for module in model.modules() for value in vars(module).values())
    computed = (value for value in held if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(model, {id(tensor): tensor.detach().clone() for tensor in computed})


def device_of(model: nn.Module) -> torch.device:
    tensors = itertools.chain(model.parameters(), model.buffers())
    return next((tensor.device for tensor in tensors), torch.device("cpu"))


@contextmanager
def in_mode(model: nn.Module, *, training: bool) -> Iterator[None]:
    """Switches `model` to one mode, then gives each of its layers back the mode that it had."""
    modes = [(module, is_training(module)) for module in model.modules()]
    try:
        set_mode(model, training)
        yield
    finally:
        for module, mode in modes:  # Parents come first, so each layer ends in its own mode.
            if is_training(module) != mode:
                set_mode(module, mode)


def is_training(model: object) -> bool:
    """A function has no mode, and nor has frozen TorchScript."""
    return bool(getattr(model, "training", False))


def set_mode(module: nn.Module, training: bool) -> None:
    """Through `train`, which a module may override."""
    with suppress(NotImplementedError):  # An exported program's mode is built in.
        module.train(training)
