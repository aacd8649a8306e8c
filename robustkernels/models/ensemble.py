"""Separate networks behind the interface of a multi-exit model."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from robustkernels.ops.branch_average import branch_average


class Ensemble(nn.Module):
    """``model(x)`` is the members' branch average, and ``model.branches(x)`` their logits.

    Args:
        members: separate networks with the same classes.
    """

    def __init__(self, members: Iterable[nn.Module]) -> None:
        super().__init__()
        if isinstance(members, nn.Module) and not isinstance(members, nn.ModuleList):
            raise TypeError(
                f"Ensemble: members must be a list of networks, got one {type(members).__name__}"
            )
        self.members = nn.ModuleList(members)
        if not self.members:
            raise ValueError("Ensemble: members must hold at least one network")
        if len(set(self.members)) < len(self.members):
            raise ValueError("Ensemble: a network is listed twice; build each member separately")

    def branches(self, x: Tensor) -> Tensor:
        """The logits of every member, ``[B, N, C]``.

        Args:
            x: a batch of inputs.
        """
        return torch.stack([member(x) for member in self.members], dim=1)

    def forward(self, x: Tensor) -> Tensor:
        return branch_average(self.branches(x))
