"""Puts the caller's objects back if a run is refused, or diverges."""

import copy
import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from robustkernels.training.methods.method import Method


class Undo:
    """An error before the first update has succeeded counts as a refusal, whatever raised it."""

    def __init__(
        self, model: nn.Module, method: Method, optimizer: Optimizer, scheduler: LRScheduler | None
    ) -> None:
        self.has_begun = False
        self._model, self._optimizer = model, optimizer
        self._schedulers = [(scheduler, scheduler.state_dict())] if scheduler else []
        self._dicts: list[Any] = [
            (held, dict(held)) for held in (vars(method), *optimizer.param_groups)
        ]
        self._dicts += [
            (optimizer.state, {w: copy.deepcopy(s) for w, s in optimizer.state.items()})
        ]
        self.keep_weights()

    def keep_weights(self) -> None:
        self._weights = {name: t.detach().to("cpu", copy=True) for name, t in self._tensors()}

    @contextmanager
    def refusing_bad_data(self, is_first_pass: bool) -> Iterator[None]:
        """Bad data that only the first pass shows is a refusal too, as mended data is a new run."""
        try:
            yield
        except (TypeError, ValueError):
            self.has_begun &= not is_first_pass
            raise

    def __enter__(self) -> "Undo":
        return self

    @torch.no_grad()
    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        is_refusal = isinstance(error, Exception) and not self.has_begun
        if is_refusal or isinstance(error, FloatingPointError):
            for name, tensor in self._tensors():
                if name in self._weights and self._weights[name].shape == tensor.shape:
                    tensor.copy_(self._weights[name])
        if is_refusal:
            for scheduler, state in self._schedulers:
                scheduler.load_state_dict(state)
            for held, before in self._dicts:
                held.clear()
                held.update(before)

    def _tensors(self) -> list[tuple[str, Tensor]]:
        own = set(self._model.parameters())
        trained = (w for group in self._optimizer.param_groups for w in group["params"])
        others = ((f"trained {n}", w) for n, w in enumerate(trained) if w not in own)  # A loss's.
        named = itertools.chain(self._model.named_parameters(), self._model.named_buffers(), others)
        return [(name, tensor) for name, tensor in named if not nn.parameter.is_lazy(tensor)]
