"""Runs a function of a model as one forward pass, however often it calls the model."""

from collections.abc import Callable
from typing import Any, cast
from weakref import WeakKeyDictionary

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from robustkernels._utils.torch_private import compiled_original, untraced
from robustkernels.engine.classifier import Logits, as_logits
from robustkernels.engine.outputs import OutputForm

Function = Callable[..., Any]

_FORMS: WeakKeyDictionary[nn.Module, OutputForm | None] = WeakKeyDictionary()


class Pass(nn.Module):
    """``function(model, *inputs)`` as a module with the model's weights."""

    def __init__(self, model: nn.Module, function: Function) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, *inputs: Tensor) -> Any:
        return self.function(self.model, *inputs)


@untraced
def logits_model(model: nn.Module, x: Tensor, anew: bool = False) -> nn.Module:
    """`as_logits`, with the passes that find the form of a model's output made only once."""
    if anew or model not in _FORMS:
        adapter = as_logits(model, x[:2], "training")
        _FORMS[model] = None if adapter is model else cast(Logits, adapter).form
    form = _FORMS[model]
    return model if form is None else Logits(model, form, [model])


def parallel_wrapper(model: nn.Module) -> DistributedDataParallel | None:
    wrappers = (model, compiled_original(model))
    return next((w for w in wrappers if isinstance(w, DistributedDataParallel)), None)


def in_one_pass(
    function: Function, model: nn.Module, wrapper: DistributedDataParallel | None, *inputs: Tensor
) -> Tensor:
    """``function(model, *inputs)``, inside one forward pass of any ``wrapper`` of the model.

    That wrapper averages no gradients of ``model.branches``, and each of its forward passes
    overwrites the BatchNorm statistics that an earlier one saved for backward.
    """
    if wrapper is None:
        return function(model, *inputs)
    module = wrapper.module
    wrapper.module = Pass(model, function)
    try:
        return wrapper(*inputs)
    finally:
        wrapper.module = module
