"""The norms in which a perturbation is measured. A new norm is one class here."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar

import torch
from torch import Tensor

from robustkernels.ops.step import l2_step_, linf_step_

Draw = Callable[..., Tensor]  # draw(width, normal=False) gives a row for each sample.

# A grid point may lie this much beyond the radius, as 8/255 is not exactly eight levels.
_ROUNDING = 1 + 1e-6
_STRETCH_OCTAVES, _BISECTIONS = (-6.0, 10.0), 14


class Norm(ABC):
    """All of its tensors are rows [B, D], but radii and lengths, which are [B, 1]."""

    name: ClassVar[str]
    step_: ClassVar[Callable[..., Tensor]]  # With the arguments of `rk.linf_step_`.

    @abstractmethod
    def length(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def dual(self, gradient: Tensor) -> Tensor:
        """The most that a step of unit length gains."""

    @abstractmethod
    def diameter(self, features: int) -> float:
        """Of the unit cube."""

    @abstractmethod
    def random(self, draw: Draw, features: int, mask: Tensor | None) -> Tensor:
        """Uniform in the unit ball of the features that `mask` allows."""

    def project(self, shifts: Tensor, radii: Tensor, scale: Tensor | float) -> Tensor:
        """Strictly into the ball. A row that is inside keeps its exact values."""
        lengths = self.length(shifts / scale)
        return shifts * torch.where(lengths > radii, radii * (1 - 1e-12) / lengths, 1)

    def to_levels(
        self, origin: Tensor, shifts: Tensor, level: Tensor, radii: Tensor, top: int
    ) -> Tensor:
        """Whole numbers from 0 to `top`, near `origin + shifts` and within the ball.

        `level` is the size of one level, in the units of the radius. Rounding alone would lose
        small shifts, so they are stretched until the rounded ones are as long as they were.
        """

        def rounded(stretch: Tensor | float) -> tuple[Tensor, Tensor]:
            levels = (origin + stretch * shifts).round_().clamp_(0, top)
            return levels, self.length((levels - origin) * level)

        nearest, length = rounded(1.0)
        is_off = (nearest - origin - shifts).abs_().amax(1, keepdim=True) > 1e-3
        budget = torch.minimum(self.length(shifts * level), radii)
        low, high = (torch.full_like(budget, octaves) for octaves in _STRETCH_OCTAVES)
        stretch = torch.zeros_like(budget)
        for _ in range(_BISECTIONS):
            middle = (low + high) / 2
            fits = rounded(middle.exp2())[1] <= budget
            stretch = torch.where(fits, middle.exp2(), stretch)
            low, high = torch.where(fits, middle, low), torch.where(fits, high, middle)
        return torch.where(is_off | (length > radii * _ROUNDING), rounded(stretch)[0], nearest)


class Linf(Norm):
    name = "linf"
    step_ = staticmethod(linf_step_)

    def length(self, rows: Tensor) -> Tensor:
        return rows.abs().amax(1, keepdim=True)

    def dual(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sum(1, keepdim=True)

    def diameter(self, features: int) -> float:
        return 1.0

    def random(self, draw: Draw, features: int, mask: Tensor | None) -> Tensor:
        return draw(features) if mask is None else draw(features).mul_(mask)

    def project(self, shifts: Tensor, radii: Tensor, scale: Tensor | float) -> Tensor:
        return shifts.clamp(-radii * scale, radii * scale)

    def to_levels(
        self, origin: Tensor, shifts: Tensor, level: Tensor, radii: Tensor, top: int
    ) -> Tensor:
        reach = radii * _ROUNDING / level
        inside = (
            (origin + shifts).round_().clamp_((origin - reach).ceil_(), (origin + reach).floor_())
        )
        return inside.clamp_(0, top)


class L2(Norm):
    name = "l2"
    step_ = staticmethod(l2_step_)

    def length(self, rows: Tensor) -> Tensor:
        return rows.norm(dim=1, keepdim=True)

    def dual(self, gradient: Tensor) -> Tensor:
        return self.length(gradient)

    def diameter(self, features: int) -> float:
        return features**0.5

    def random(self, draw: Draw, features: int, mask: Tensor | None) -> Tensor:
        volume, directions = (draw(1) + 1) / 2, draw(features, normal=True)
        if mask is not None:
            directions *= mask
        dimensions = features if mask is None else mask.sum(1, keepdim=True)
        return directions.mul_(
            volume ** (1 / dimensions) / self.length(directions).clamp_min(1e-12)
        )


NORMS: dict[str, Norm] = {norm.name: norm for norm in (Linf(), L2())}
