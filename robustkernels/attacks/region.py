"""Where the adversarial examples of some samples may lie."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustkernels.attacks.grid import Grid
from robustkernels.attacks.norms import Draw, Norm

Side = float | Tensor

# In L0 a random feature goes only this share of the way to its bound, so that steps can replace it.
_COUNTED_START = 0.3


@dataclass(frozen=True)
class Region:
    """A threat model around a batch, with one contiguous row for each sample, in float32 or wider.

    Attacks work on *points*: inputs divided by ``scale``, so that the ball is round. Without a
    scale, points and inputs are the same numbers.

    Attributes:
        clean: the clean points [B, D].
        eps: each sample's radius, or infinity.
        mask: None, or which features may change [B, D].
        bounds: of the points. Each side is a number or one row.
        norm: measures perturbations.
    """

    clean: Tensor
    eps: Tensor
    mask: Tensor | None
    bounds: tuple[Side, Side]
    norm: Norm
    inputs: Tensor  # The clean rows as the model takes them.
    input_bounds: tuple[Side, Side]
    scale: Tensor | None
    grid: Grid | None
    sample_shape: torch.Size
    dtype: torch.dtype  # Of the caller's inputs.
    is_ball: bool  # Whether eps is finite.
    rounds_search: bool  # Whether the search sees its points as they would be returned.

    def __getitem__(self, rows: Tensor) -> "Region":
        clean = self.clean.index_select(0, rows)
        return replace(
            self,
            clean=clean,
            eps=self.eps.index_select(0, rows),
            mask=None if self.mask is None else self.mask.index_select(0, rows),
            inputs=clean if self.scale is None else self.inputs.index_select(0, rows),
        )

    @property
    def widest(self) -> float:
        """The largest range of any feature."""
        span = self.bounds[1] - self.bounds[0]
        return float(span.max()) if isinstance(span, Tensor) else span

    @property
    def spans(self) -> Tensor:
        """Each feature's range, as one row or one number."""
        span = self.bounds[1] - self.bounds[0]
        return span if isinstance(span, Tensor) else self.clean.new_full((), span)

    @property
    def image_shape(self) -> tuple[int, int, int]:
        """A sample as channels, height and width. One that is no image is one pixel high."""
        sizes = self.sample_shape
        if len(sizes) < 2:
            return 1, 1, math.prod(sizes)
        return sizes[0], math.prod(sizes[1:-1]), sizes[-1]

    def clip(self, points: Tensor) -> Tensor:
        """``points`` within the bounds.

        Args:
            points: [B, D].
        """
        return clip(points, self.bounds)

    def distance(self, points: Tensor) -> Tensor:
        """From the clean points, [B].

        Args:
            points: [B, D].
        """
        return self.norm.length(points - self.clean)[:, 0]

    def is_outside(self, rows: Tensor) -> Tensor:
        """Which unscaled rows leave the ball, the bounds or the mask by more than rounding."""
        scale = 1 if self.scale is None else self.scale
        allowed = clip(rows, self.input_bounds)
        allowed = allowed if self.mask is None else torch.where(self.mask, allowed, self.inputs)
        rounding = 2 * torch.finfo(self.dtype).eps * self.inputs.abs()
        distance, excess = (
            self.norm.length((rows - other).abs_().sub_(rounding).clamp_min_(0) / scale)[:, 0]
            for other in (self.inputs, allowed)
        )
        return ~(distance.sub_(self.eps).clamp_min_(0) + excess <= 1e-4 * self.eps)

    def step_(
        self,
        points: Tensor,
        gradient: Tensor,
        size: Side,
        momentum: Tensor | None = None,
        decay: float = 0.0,
    ) -> Tensor:
        """Moves ``points`` in place, and projects them into the ball and the bounds.

        Args:
            points: [B, D].
            gradient: the direction in which to ascend.
            size: the length of the step, for all samples or for each. 0 only projects.
            momentum: as in ``rk.linf_step_``.
            decay: of the momentum.
        """
        limits = dict(eps=self.eps, bounds=self.bounds, mask=self.mask)
        return self.norm.step_(
            points, self.clean, gradient, step_size=size, momentum=momentum, decay=decay, **limits
        )

    def random_points(self, draw: Draw, share: float = 1.0) -> Tensor:
        noise = self.norm.random(draw, self.clean.shape[1], self.mask)
        if self.norm.counts:
            return self.clean.lerp(self.displaced(noise), _COUNTED_START * share)
        return self.clip(noise.mul_(self.eps[:, None] * share).add_(self.clean))

    def displaced(self, directions: Tensor) -> Tensor:
        """The clean points moved to the edge of their balls, and then clipped.

        Args:
            directions: [B, D].
        """
        if self.norm.is_sparse:
            return self.step_(self.clean.clone(), directions, self.eps)
        if self.mask is not None:
            directions = directions * self.mask
        stretch = self.eps[:, None] / self.norm.length(directions).clamp_min(1e-12)
        return self.clip(self.clean.addcmul(directions, stretch))

    def unscaled(self, points: Tensor) -> Tensor:
        if self.scale is None:
            return points
        return clip(self.inputs.addcmul(points - self.clean, self.scale), self.input_bounds)

    def points_of(self, rows: Tensor) -> Tensor:
        return rows if self.scale is None else self.clean.addcdiv(rows - self.inputs, self.scale)

    def searched_inputs(self, points: Tensor) -> Tensor:
        """What the model is given for `points`. Gradients pass straight through any rounding."""
        rows = self.unscaled(points)
        return self.rounded(rows).to(rows.dtype) if self.rounds_search else rows

    def rounded(self, rows: Tensor) -> Tensor:
        """Unscaled `rows` on the grid and in the caller's dtype, still inside their balls."""
        if self.grid:
            return self.grid.round(rows, self.inputs, self.norm, self.eps, self.mask).to(self.dtype)
        if not self.is_ball and rows.dtype != self.dtype:
            rows = clip(rows.to(self.dtype).to(rows.dtype), self.input_bounds)
        return round_towards(rows, self.inputs, self.dtype)

    def strictly_inside(self, rows: Tensor, radii: Tensor) -> tuple[Tensor, Tensor]:
        """Any unscaled `rows` as inputs that the threat model allows, and their distances.

        It works in float64, which some devices lack, so `radii` and the distances are on the CPU.
        """
        inputs, points = self.inputs.cpu().double(), rows.cpu().double()
        lower, upper, scale = (
            each.cpu().double() if isinstance(each, Tensor) else each
            for each in (*self.input_bounds, 1.0 if self.scale is None else self.scale)
        )
        mask = None if self.mask is None else self.mask.cpu()
        shifts = (points - inputs).nan_to_num_(0, 0, 0)
        shifts = shifts if mask is None else shifts.mul_(mask)
        if self.is_ball:
            shifts = self.norm.project(shifts, radii[:, None], scale)
        exact = replace(self, inputs=inputs, eps=radii, mask=mask, input_bounds=(lower, upper))
        allowed = exact.rounded(clip(inputs + shifts, (lower, upper)))
        distances = self.norm.length((allowed - inputs) / scale)[:, 0].minimum(radii)
        return allowed.to(self.inputs), distances


def clip(rows: Tensor, bounds: tuple[Side, Side]) -> Tensor:
    return rows.clamp_min(bounds[0]).clamp_max_(bounds[1])


def round_towards(rows: Tensor, anchor: Tensor, dtype: torch.dtype) -> Tensor:
    """`rows` in `dtype`, rounded so that they stay in any ball around `anchor`."""
    if rows.dtype == dtype:
        return rows
    nearest = rows.to(dtype)
    overshot = (nearest - anchor).abs() > (rows - anchor).abs()
    return torch.where(overshot, torch.nextafter(nearest, anchor.to(dtype)), nearest)
