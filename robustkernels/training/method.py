"""What every training method offers."""

from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.optim import Optimizer


class Method(ABC):
    """Takes a batch and does its updates. A new method defines ``losses``.

    In a loop of your own::

        method.prepare(model)
        model.train()
        for x, y in loader:
            method.step(model, optimizer, x, y)
    """

    def prepare(self, model: nn.Module) -> None:  # noqa: B027 (most methods need nothing)
        """Get ready to train ``model``, once it is on its device."""

    @abstractmethod
    def losses(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        """One loss for each update that the batch calls for.

        Each is computed only when asked for, so it sees the updates made before it. Loop over
        this in place of ``step`` to scale or clip gradients.
        """

    def step(self, model: nn.Module, optimizer: Optimizer, x: Tensor, y: Tensor) -> Tensor:
        """Do the batch's updates. Returns their mean loss, detached and still on the device."""
        values = []
        for loss in self.losses(model, x, y):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            values.append(loss.detach())
        return torch.stack(values).mean()
