"""The grid of values that a file of whole numbers can hold, such as an 8-bit image."""

from dataclasses import dataclass

import torch
from torch import Tensor

from robustkernels.attacks.norms import Norm


@dataclass(frozen=True)
class Grid:
    """Evenly spaced values from each feature's lower bound to its upper one."""

    levels: int
    lower: Tensor  # These are single rows, or numbers.
    span: Tensor
    scale: Tensor
    rounding: float  # Of the inputs' dtype.

    def round(
        self, points: Tensor, inputs: Tensor, norm: Norm, eps: Tensor, mask: Tensor | None
    ) -> Tensor:
        """A grid point near each row of `points`, within `eps` of the clean `inputs`."""
        lower, span, scale = (each.to(points) for each in (self.lower, self.span, self.scale))
        top = self.levels - 1
        step = torch.where(span > 0, span, 1) / top
        origin = (inputs - lower) / step
        slack = self.rounding * (inputs.abs() + lower.abs() + step) * 2 / step
        origin = torch.where((origin.round() - origin).abs() <= slack, origin.round(), origin)
        free = origin if mask is None else origin * mask  # A masked feature stays as it is.
        levels = norm.to_levels(free, (points - inputs) / step, step / scale, eps[:, None], top)
        moves = levels != origin if mask is None else (levels != origin) & mask
        return torch.where(moves, levels * span / top + lower, inputs)
