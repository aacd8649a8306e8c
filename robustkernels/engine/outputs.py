"""Turns what a model returns into logits."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustkernels._utils.modules import Model

# The exp of log-probabilities is their softmax too.
_SOFTMAXES = (
    torch.softmax,
    Tensor.softmax,
    functional.softmax,
    torch.special.softmax,
    torch.exp,
    Tensor.exp,
)


def checked_scores(name: str, output: object, samples: int) -> Tensor:
    if not isinstance(output, Tensor):
        raise TypeError(
            f"{name}: the model returned a {type(output).__name__}, not a tensor of logits. "
            "Wrap it in a module or function that picks them out, such as lambda x: model(x)[0]"
        )
    if samples == 1 and output.dim() == 1:  # The model squeezed a batch of one.
        output = output[None]
    if output.dim() != 2 or len(output) != samples or output.shape[1] < 2:
        raise ValueError(
            f"{name}: the model must return logits of shape ({samples}, classes) with at least "
            f"2 classes, but returned {tuple(output.shape)}"
        )
    if not output.is_floating_point():
        raise TypeError(f"{name}: the model must return floating-point logits, not {output.dtype}")
    return output


def are_probabilities(scores: Tensor) -> bool:
    scores = scores.detach()
    if not scores.min() >= 0:
        return False
    tolerance = max(1e-4, 2 * torch.finfo(scores.dtype).eps)
    return bool((scores.sum(1, dtype=torch.float32) - 1).abs().max() <= tolerance)


def logits_behind(model: Model, x: Tensor) -> Tensor:
    """For a model that returns probabilities: the input of its final softmax, or else their log.

    The input is the better of the two, as a saturated softmax has no gradient left.
    """
    with _SoftmaxWatch() as watch:
        probabilities = model(x)
    if probabilities is watch.output:
        return watch.logits
    return _safe_log(probabilities)


def _safe_log(probabilities: Tensor) -> Tensor:
    wide = probabilities.to(torch.promote_types(probabilities.dtype, torch.float32))
    return (wide + torch.finfo(wide.dtype).tiny).log()


class _SoftmaxWatch(TorchFunctionMode):
    logits: Tensor
    output: Tensor | None = None

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if func in _SOFTMAXES:
            self.logits, self.output = args[0] if args else kwargs["input"], result
        return result
