"""Puts the caller's objects back if a run is refused, or diverges."""

import itertools

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from robustkernels.training.methods.method import Method


class Undo:
    """An error before the first update has succeeded counts as a refusal, whatever raised it."""

    def __init__(self, model: nn.Module, method: Method, optimizer: Optimizer) -> None:
        self.has_begun = False
        self._model = model
        self._dicts = [(held, dict(held)) for held in (vars(method), *optimizer.param_groups)]
        self.keep_weights()

    def keep_weights(self) -> None:
        self._weights = {name: t.detach().to("cpu", copy=True) for name, t in self._tensors()}

    def __enter__(self) -> "Undo":
        return self

    @torch.no_grad()
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        is_refusal = isinstance(error, Exception) and not self.has_begun
        if is_refusal or isinstance(error, FloatingPointError):
            for name, tensor in self._tensors():
                if name in self._weights and self._weights[name].shape == tensor.shape:
                    tensor.copy_(self._weights[name])
        for held, before in self._dicts if is_refusal else ():
            held.clear()
            held.update(before)

    def _tensors(self) -> list[tuple[str, Tensor]]:
        named = itertools.chain(self._model.named_parameters(), self._model.named_buffers())
        return [(name, tensor) for name, tensor in named if not nn.parameter.is_lazy(tensor)]
