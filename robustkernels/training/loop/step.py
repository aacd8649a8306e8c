"""The updates for one batch. Off the CPU, they never make the host wait."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels.training.adversaries.adversary import Adversary
from robustkernels.training.adversaries.steady import SteadyAttack
from robustkernels.training.loop.parallel import broadcast_buffers
from robustkernels.training.loop.setup import Setup, check_labels
from robustkernels.training.loop.state import State
from robustkernels.training.loop.step_graph import StepGraph, layout_of
from robustkernels.training.methods.method import Method
from robustkernels.training.methods.passes import parallel_wrapper


class Step:
    """A user's own method or attack may wait, or keep state in Python, so it is never captured."""

    def __init__(self, model: nn.Module, setup: Setup, state: State) -> None:
        self._model, self._state, self._classes = model, state, setup.classes
        self._device, self._half, options = setup.device, setup.half, setup.options
        method, attack = state.method, state.method.attack
        is_ours = attack is None or _is_ours(type(attack))
        self._graph = None
        if (
            options.replay
            and is_ours
            and _is_ours(type(method))
            and parallel_wrapper(model) is None
        ):
            self._graph = StepGraph(state.model, state.optimizer)
        self._steady = None
        if isinstance(attack, Adversary):
            own = attack.options
            replay = own.replay or options.replay
            engine = replace(own, precision=own.precision or setup.half, replay=replay)
            method = method.against(attack := replace(attack, options=engine))
            if self._device.type != "cpu" and is_ours and _is_ours(method.updates, method.losses):
                self._steady = SteadyAttack(attack, setup.example, replay and not self._graph)
                method = method.against(self._steady)
        self._method = method.compiled() if options.compile else method
        self._layout = layout_of(state.model)
        self._labels: list[Tensor] = []

    def __call__(self, x: Tensor, y: Tensor, share_of_eps: float) -> Tensor:
        """The mean loss of the batch's updates, still on the device."""
        state, method, values = self._state, self._method, []
        if self._steady:
            self._steady.scale(share_of_eps)
        elif share_of_eps < 1 and isinstance(method.attack, Adversary):
            method = method.against(method.attack.scaled(share_of_eps))
        passes = partial(self._backward_passes, method)
        graph = None if self._steady and self._steady.needs_loss_scale else self._graph
        for loss in graph.run(passes, x, y) if graph else passes(x, y):
            state.scaler.step(state.optimizer)
            state.scaler.update()
            values.append(loss)
        broadcast_buffers(self._model)
        if state.scheduler:
            state.scheduler.step()
        if state.average:
            state.average.update()
        return values[0] if len(values) == 1 else torch.stack(values).mean()

    def checked_labels(self, y: Tensor) -> Tensor:
        """On a GPU a bad label would end the process, so it is replaced until `check` raises."""
        if y.is_cpu:
            check_labels(y, self._classes)
            return y
        self._labels += y.aminmax()
        return y.clamp(0, self._classes - 1)

    def check(self) -> None:
        """The checks of the data that were put off, as they wait for the device."""
        if self._labels:
            check_labels(torch.stack(self._labels), self._classes)
            self._labels.clear()
        if self._steady:
            self._steady.check()

    def begin_epoch(self) -> None:
        if self._steady:
            self._steady.begin_epoch()
        before, self._layout = self._layout, layout_of(self._state.model)
        if self._layout != before:  # `on_epoch` has frozen or replaced a layer.
            self.close()

    def close(self) -> None:
        """Frees the graphs now. One that is collected during a later capture would abort that."""
        if self._graph:
            self._graph.clear()
        if self._steady:
            self._steady.drop_graphs()

    def _backward_passes(self, method: Method, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        """For each update, leaves its gradients in the weights and yields its loss."""
        losses = method.losses(self._model, x, y)
        while True:
            with torch.autocast(self._device.type, self._half, enabled=self._half is not None):
                loss = next(losses, None)
            if loss is None:
                return
            self._state.optimizer.zero_grad()
            self._state.scaler.scale(loss).backward()
            yield loss.detach().float()


def _is_ours(*definitions: Any) -> bool:
    return all(each.__module__.startswith("robustkernels.") for each in definitions)
