"""Runs a function of a model as one forward pass, however often it calls the model."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robustkernels._utils.torch_private import compiled_original

Function = Callable[..., Any]


class Pass(nn.Module):
    """``function(model, *inputs)`` as a module with the model's weights."""

    def __init__(self, model: nn.Module, function: Function) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.model, *inputs)


def parallel_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    wrappers = (model, compiled_original(model))
    return next((w for w in wrappers if isinstance(w, DistributedDataParallel)), None)


def in_one_pass(function: Function, model: nn.Module, *inputs: Tensor) -> Tensor:
    """``function(model, *inputs)``, inside one forward pass of a DistributedDataParallel ``model``.

    That wrapper averages no gradients of ``model.branches``, and each of its forward passes
    overwrites the BatchNorm statistics that an earlier one saved for backward.
    """
    wrapper = parallel_wrapper(model)
    if wrapper is None:
        return function(model, *inputs)
    module = wrapper.module
    wrapper.module = Pass(module, function)
    try:
        return wrapper(*inputs)
    finally:
        wrapper.module = module
