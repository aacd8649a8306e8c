"""The norms in which a perturbation is measured. A new norm is one class here."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from typing import Any, ClassVar

import torch
from torch import Tensor

from robustkernels._utils.checks import check_choice
from robustkernels.ops.sparse_step import l0_step_, l1_step_
from robustkernels.ops.step import l2_step_, linf_step_

Draw = Callable[..., Tensor]  # draw(width, normal=False) gives a row for each sample.

# A grid point may lie this much beyond the radius, as 8/255 is not exactly eight levels.
_ROUNDING = 1 + 1e-6
_STRETCH_OCTAVES, _BISECTIONS = (-6.0, 10.0), 14
# In ranges: an L0 step of half of eps, and one so long that the last point no longer matters.
_HALF_L0_STEP, _LONGEST_L0_STEP = 3.0, 1e9


class Norm(ABC):
    """All of its tensors are rows [B, D], but radii and lengths, which are [B, 1]."""

    name: ClassVar[str]
    is_sparse: ClassVar[bool] = False  # Whether its best perturbations change few features.
    counts: ClassVar[bool] = False  # Whether it ignores how far a feature moves.

    def for_samples(self, shape: torch.Size) -> "Norm":
        return self

    @abstractmethod
    def step_(self, x_adv: Tensor, x: Tensor, grad: Tensor, **settings: Any) -> Tensor:
        """As `rk.linf_step_`. From `x`, a step of `eps` does best on a linear model."""

    @abstractmethod
    def length(self, rows: Tensor) -> Tensor: ...

    @abstractmethod
    def dual(self, gradient: Tensor) -> Tensor:
        """The most that a step of unit length gains."""

    @abstractmethod
    def diameter(self, features: int, span: Any = 1.0) -> Any:
        """Of a cube whose side is `span`, a number or a tensor."""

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

    def step_(self, x_adv: Tensor, x: Tensor, grad: Tensor, **settings: Any) -> Tensor:
        return linf_step_(x_adv, x, grad, **settings)

    def length(self, rows: Tensor) -> Tensor:
        return rows.abs().amax(1, keepdim=True)

    def dual(self, gradient: Tensor) -> Tensor:
        return gradient.abs().sum(1, keepdim=True)

    def diameter(self, features: int, span: Any = 1.0) -> Any:
        return span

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

    def step_(self, x_adv: Tensor, x: Tensor, grad: Tensor, **settings: Any) -> Tensor:
        return l2_step_(x_adv, x, grad, **settings)

    def length(self, rows: Tensor) -> Tensor:
        return rows.norm(dim=1, keepdim=True)

    def dual(self, gradient: Tensor) -> Tensor:
        return self.length(gradient)

    def diameter(self, features: int, span: Any = 1.0) -> Any:
        return span * features**0.5

    def random(self, draw: Draw, features: int, mask: Tensor | None) -> Tensor:
        volume, directions = (draw(1) + 1) / 2, draw(features, normal=True)
        if mask is not None:
            directions *= mask
        dimensions = features if mask is None else mask.sum(1, keepdim=True)
        return directions.mul_(
            volume ** (1 / dimensions) / self.length(directions).clamp_min(1e-12)
        )


class _Sparse(Norm):
    is_sparse = True

    def step_(self, x_adv: Tensor, x: Tensor, grad: Tensor, **settings: Any) -> Tensor:
        eps, size, mask = settings["eps"], settings["step_size"], settings["mask"]
        if (momentum := settings.get("momentum")) is not None:
            grad = grad if mask is None else grad * mask
            unit = grad / grad.abs().mean(1, keepdim=True)
            grad = momentum.mul_(settings["decay"]).add_(unit.nan_to_num_(0, 0, 0))
        sizes = size if isinstance(size, Tensor) else torch.full_like(eps, size)
        self._step_(x_adv, x, grad, sizes, eps, bounds=settings["bounds"], mask=mask)
        return x_adv

    @abstractmethod
    def _step_(
        self, x_adv: Tensor, x: Tensor, grad: Tensor, size: Tensor, eps: Tensor, **limits: Any
    ) -> None: ...


class L1(_Sparse):
    name = "l1"

    def _step_(
        self, x_adv: Tensor, x: Tensor, grad: Tensor, size: Tensor, eps: Tensor, **limits: Any
    ) -> None:
        size = size.minimum(eps)  # A longer step would spread over features that are less steep.
        l1_step_(x_adv, x, grad, size, eps, size, **limits)

    def length(self, rows: Tensor) -> Tensor:
        return rows.abs().sum(1, keepdim=True)

    def dual(self, gradient: Tensor) -> Tensor:
        return gradient.abs().amax(1, keepdim=True)

    def diameter(self, features: int, span: Any = 1.0) -> Any:
        return span * features

    def random(self, draw: Draw, features: int, mask: Tensor | None) -> Tensor:
        # Laplace noise over its length. One more feature, which is then left out, fills the inside.
        uniform = draw(features + 1)
        noise = uniform.abs().clamp_min_(1e-12).log_().mul_(uniform.sign())
        if mask is not None:
            noise[:, 1:] *= mask
        return noise[:, 1:] / self.length(noise).clamp_min(1e-12)


class L0(_Sparse):
    """The number of features that change. A row is `channels` runs of them, which count as one."""

    name = "l0"
    counts = True

    def __init__(self, channels: int = 1) -> None:
        self.channels = channels

    def _step_(
        self, x_adv: Tensor, x: Tensor, grad: Tensor, size: Tensor, eps: Tensor, **limits: Any
    ) -> None:
        # A count is no length, so a step's share of eps says how far the gradient outweighs x_adv.
        odds = (size / (eps - size).clamp_min_(0)).nan_to_num_(0)
        length = odds.mul_(_HALF_L0_STEP).clamp_max_(_LONGEST_L0_STEP)
        l0_step_(x_adv, x, grad, length, eps, channels=self.channels, **limits)

    def pixel_sizes(self, rows: Tensor) -> Tensor:
        """The largest change of each pixel."""
        sizes = rows.abs()
        return sizes if self.channels == 1 else sizes.unflatten(1, (self.channels, -1)).amax(1)

    def dual(self, gradient: Tensor) -> Tensor:
        """For a gradient that has been multiplied by each feature's room."""
        gains = gradient.abs().unflatten(1, (self.channels, -1))
        return (gains[:, 0] if self.channels == 1 else gains.sum(1)).amax(1, keepdim=True)

    def length(self, rows: Tensor) -> Tensor:
        return self.pixel_sizes(rows).sign_().sum(1, keepdim=True)

    def diameter(self, features: int, span: Any = 1.0) -> Any:
        count = features // self.channels
        return torch.full_like(span, count) if isinstance(span, Tensor) else count

    def random(self, draw: Draw, features: int, mask: Tensor | None) -> Tensor:
        """Only a direction, as this ball cannot be scaled."""
        return draw(features)

    def project(self, shifts: Tensor, radii: Tensor, scale: Tensor | float) -> Tensor:
        return shifts * self._are_largest(self.pixel_sizes(shifts / scale), radii)

    def to_levels(
        self, origin: Tensor, shifts: Tensor, level: Tensor, radii: Tensor, top: int
    ) -> Tensor:
        levels, nearest = ((origin + each).round_().clamp_(0, top) for each in (shifts, 0))
        if not (self.length(levels - origin) > radii).any():
            return levels
        # A pixel that is off the grid must change, so it comes first.
        sizes = self.pixel_sizes(levels - origin)
        sizes.masked_fill_(self.pixel_sizes(nearest - origin) > 0, math.inf)
        return torch.where(self._are_largest(sizes, radii), levels, nearest)

    def _are_largest(self, sizes: Tensor, counts: Tensor) -> Tensor:
        order = sizes.argsort(dim=1, descending=True, stable=True)
        is_early = torch.arange(1, sizes.shape[1] + 1, device=sizes.device) <= counts
        return torch.empty_like(is_early).scatter_(1, order, is_early).repeat(1, self.channels)


class L0Pixels(L0):
    name = "l0-pixels"

    def for_samples(self, shape: torch.Size) -> Norm:
        return L0Pixels(shape[0] if len(shape) > 1 else 1)


NORMS: dict[str, Norm] = {norm.name: norm for norm in (Linf(), L2(), L1(), L0(), L0Pixels())}
DENSE_NORMS = tuple(name for name, norm in NORMS.items() if not norm.is_sparse)


def norm_name(owner: str, spelling: object, choices: Collection[str] = NORMS) -> str:
    """The name that reports hold, from any case of it, such as "Linf" or "L2"."""
    name = spelling.lower() if isinstance(spelling, str) else spelling
    check_choice(owner, "norm", name if name in tuple(choices) else spelling, choices)
    return str(name)
