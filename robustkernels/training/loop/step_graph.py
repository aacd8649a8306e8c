"""A batch's attack, forward and backward passes as one CUDA graph for each update.

The optimizer runs between the graphs, so any optimizer, schedule and loss scaler will do.
"""

import itertools
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import get_gradient_edge
from torch.optim import Optimizer

from robustkernels._utils.torch_private import copy_all_
from robustkernels.engine import replay

BackwardPasses = Callable[[Tensor, Tensor], Iterator[Tensor]]


def layout_of(model: nn.Module) -> list[object]:
    """What a graph takes for granted: where the tensors lie, which are trained, and the modes."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    modes = (module.training for module in model.modules())
    return [*((_address(tensor), tensor.requires_grad) for tensor in tensors), *modes]


def _address(tensor: Tensor) -> int:
    """A sparse tensor has no single storage."""
    return tensor.data_ptr() if tensor.layout == torch.strided else id(tensor)


class _Update(NamedTuple):
    graph: Any
    loss: Tensor
    gradients: list[tuple[Tensor, Tensor | None]]


class StepGraph:
    """Captures the first full batch whose shape has run before. Other shapes run as they are."""

    def __init__(self, model: nn.Module, optimizer: Optimizer) -> None:
        self._model, self._optimizer = model, optimizer
        self._has_given_up = False
        self.clear()

    def clear(self) -> None:
        self._updates: list[_Update] = []
        self._inputs: list[Tensor] = []
        self._update_counts: dict[torch.Size, int] = {}

    def run(self, passes: BackwardPasses, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        if self._updates and x.shape == self._inputs[0].shape:
            copy_all_(self._inputs, [x, y])
            return map(_replayed, self._updates)
        if self._updates or self._has_given_up:
            return passes(x, y)
        is_full = all(len(x) >= shape[0] for shape in self._update_counts)
        is_ready = is_full and x.shape in self._update_counts
        return (self._capture if is_ready else self._warm_up)(passes, x, y)

    def _warm_up(self, passes: BackwardPasses, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        # Held, so that a new buffer cannot take an old one's address.
        buffers, layout, count = list(self._model.buffers()), layout_of(self._model), 0
        for loss in passes(x, y):
            yield loss
            count += 1
        if layout_of(self._model) != layout:
            self._give_up("the model replaces a buffer in its forward pass")
        elif any(map(_is_in_a_live_graph, self._model.parameters())):
            self._give_up("a tensor with a gradient function outlives the model's pass")
        else:
            self._update_counts[x.shape] = count
        del buffers

    def _give_up(self, reason: str) -> None:
        self._has_given_up = True
        warnings.warn(f"fit: the steps run without replay, as {reason}", stacklevel=2)

    def _capture(self, passes: BackwardPasses, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        self._inputs = [x.clone(), y.clone()]
        trained = (weight for group in self._optimizer.param_groups for weight in group["params"])
        weights = list(dict.fromkeys([*self._model.parameters(), *trained]))
        losses, pool = passes(*self._inputs), None
        for _ in range(self._update_counts[x.shape]):
            graph, (loss,) = replay.capture(lambda: (next(losses),), x.device, pool)
            self._updates.append(_Update(graph, loss, [(w, w.grad) for w in weights]))
            pool = graph.pool()
            yield _replayed(self._updates[-1])


def _replayed(update: _Update) -> Tensor:
    update.graph.replay()
    for weight, gradient in update.gradients:
        weight.grad = gradient
    return update.loss.clone()  # The next replay writes over it.


def _is_in_a_live_graph(weight: Tensor) -> bool:
    """Its gradient would then be added up on the stream of that older pass, outside the capture."""
    if not weight.requires_grad:
        return False

    def metadata() -> Any:
        return get_gradient_edge(weight).node.metadata

    metadata()["is_held"] = True  # A node that nothing holds is made anew, without the mark.
    return metadata().pop("is_held", False)
