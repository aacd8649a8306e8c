"""The threat model: what an attacker may do to an input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustkernels._utils.checks import check_counts
from robustkernels.attacks.grid import Grid
from robustkernels.attacks.norms import NORMS, norm_name
from robustkernels.attacks.region import Region, Side, clip, round_towards

Numbers = float | Sequence[float] | Tensor
Bounds = tuple[Numbers | None, Numbers | None] | None

# How far outside the bounds rounding may have put an input, as a share of the input's range.
_DUST = 1e-5
_MOST_LEVELS = 2**16
PER_FEATURE = "For a budget for each feature, pass it as scale=, with eps=1"


@dataclass(frozen=True, kw_only=True)
class ThreatModel:
    """What an attacker may do to an input, apart from how much.

    Args:
        norm: "linf", "l2", "l1", "l0" or "l0-pixels", in either case.
        bounds: None, or the lower and the upper side. A side is None, a number, one value for each
            channel, or a tensor that broadcasts to one sample.
        mask: broadcasts to the batch. Features where it is 0 do not change.
        scale: broadcasts to one sample. The ball is ``norm(perturbation / scale) <= eps``.
        levels: examples take only so many evenly spaced values between the bounds.
    """

    norm: str = "linf"
    bounds: Bounds = (0, 1)
    mask: Any = None
    scale: Numbers | None = None
    levels: int | None = None

    def around(self, x: Tensor, eps: Numbers | None, owner: str, *, checked: bool = True) -> Region:
        """The region in which the examples of a batch may lie.

        Args:
            x: the batch.
            eps: the radius, for all samples or for each. None sets no limit.
            owner: the name that errors begin with.
            checked: False skips the checks of values, each of which makes the host wait for a GPU.
        """
        norm = NORMS[norm_name(owner, self.norm)].for_samples(x.shape[1:])
        batch = _Batch(owner, x)
        input_bounds = bounds = batch.read_bounds(self.bounds, checked)
        inputs = clean = batch.within(bounds) if checked else batch.rows
        mask, scale = batch.read_mask(self.mask), batch.read_scale(self.scale, checked)
        if scale is not None:
            if not checked or not scale.all():  # A feature without a budget stays as it is.
                mask = (scale != 0).expand_as(inputs) & (True if mask is None else mask)
                scale = scale.masked_fill(scale == 0, 1)
            clean, bounds = inputs / scale, (bounds[0] / scale, bounds[1] / scale)
        is_ball = eps is not None
        region = Region(
            clean=clean,
            eps=per_sample(owner, "eps", eps, x, checked)
            if eps is not None
            else clean.new_full((len(x),), math.inf),
            mask=mask,
            bounds=bounds,
            norm=norm,
            inputs=inputs,
            input_bounds=input_bounds,
            scale=scale,
            grid=batch.read_grid(self.levels, input_bounds, scale, checked),
            sample_shape=x.shape[1:],
            dtype=x.dtype,
            is_ball=is_ball,
            rounds_search=is_ball,
        )
        if norm.counts and checked and x.numel():
            _check_counting(owner, region)
        if is_ball and checked and x.numel():
            check_radius(owner, region)
        return region


def check_bytes(owner: str, x: object, bounds: Bounds) -> None:
    """An array of bytes is read into [0, 1], where a radius for 0 to 255 would be absurd."""
    if not (isinstance(x, np.ndarray) and x.dtype == np.uint8):
        return
    upper = bounds[-1] if isinstance(bounds, tuple | list) and bounds else None
    if upper is None or _as_tensor(owner, "bounds", upper, None).max() > 1:
        raise ValueError(
            f"{owner}: an array of bytes is divided by 255, but the bounds are {bounds!r:.40}. "
            "Pass floating-point inputs in the units that the model takes, as x.astype('float32')"
        )


def _check_counting(owner: str, region: Region) -> None:
    if region.widest == math.inf:
        raise ValueError(
            f"{owner}: L0 does not limit how far a feature moves, so the bounds must be finite"
        )
    if 0 < (largest := float(region.eps.max())) < 1:
        raise ValueError(
            f"{owner}: in L0, eps is how many features or pixels may change, so eps={largest:g} "
            "allows none"
        )


def check_radius(owner: str, region: Region) -> None:
    if region.norm.name == "linf":
        widest, largest = region.widest, float(region.eps.max())
        if largest > widest * (1 + _DUST):
            raise ValueError(
                f"{owner}: eps={largest:g} is wider than the bounds, which span {widest:g}. eps is "
                f"in the units of x: did you mean {largest:g}/255?"
            )
    if region.grid:
        inputs = region.inputs
        nearest = region.grid.round(inputs, inputs, region.norm, region.eps + math.inf, region.mask)
        shifts = (nearest - inputs) / (1 if region.scale is None else region.scale)
        if (region.norm.length(shifts)[:, 0] > region.eps).any():
            raise ValueError(
                f"{owner}: x is not on the grid of {region.grid.levels} levels, and no point of "
                "the grid lies within eps of it. Round x to the grid first"
            )


def per_sample(owner: str, name: str, value: Numbers, x: Tensor, checked: bool = True) -> Tensor:
    """A finite, non-negative number for each sample of `x`."""
    count, dtype = len(x), torch.promote_types(x.dtype, torch.float32)
    if isinstance(value, Real):
        values = torch.full((count,), float(value), dtype=dtype, device=x.device)
        is_valid = 0 <= float(value) < math.inf
    else:
        values = _as_tensor(owner, name, value, dtype)
        shapes = [(count,), (count, *[1] * (x.dim() - 1))]
        if values.numel() != 1 and (values.shape not in shapes or values.shape == x.shape[1:]):
            raise ValueError(
                f"{owner}: {name} must be one number or one per sample, of shape "
                f"{shapes[values.shape == x.shape[1:]]}, but has shape {tuple(values.shape)}. "
                + PER_FEATURE
            )
        is_valid = not checked or bool(((values >= 0) & (values < math.inf)).all())
        values = values.to(x.device).reshape(-1).expand(count).clone()
    if not is_valid:
        raise ValueError(f"{owner}: {name} must be finite and not negative")
    return values


def _as_tensor(owner: str, name: str, value: object, dtype: torch.dtype | None) -> Tensor:
    try:
        return torch.as_tensor(value, dtype=dtype).detach()
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{owner}: {name} must be numbers, not {value!r:.60}") from error


class _Batch:
    """Reads each part of a threat model in the shape of a batch."""

    def __init__(self, owner: str, x: Tensor) -> None:
        if not x.is_floating_point():
            raise TypeError(f"{owner}: x must be a floating-point tensor, not {x.dtype}")
        if x.dim() == 0:
            raise ValueError(f"{owner}: x needs a batch dimension")
        self.owner, self.shape, self.dtype = owner, x.shape, x.dtype
        working = torch.promote_types(x.dtype, torch.float32)
        self.rows = self._as_rows(x.detach().to(working)).contiguous()

    def read_bounds(self, bounds: Bounds, checked: bool) -> tuple[Side, Side]:
        if bounds is None:
            return -math.inf, math.inf
        if isinstance(bounds, Real) or len(bounds) != 2:
            raise ValueError(f"{self.owner}: bounds must be a pair (lower, upper), or None")
        lower, upper = self._read_side(bounds[0], -math.inf), self._read_side(bounds[1], math.inf)
        is_ordered = lower <= upper
        if checked and not (is_ordered.all() if isinstance(is_ordered, Tensor) else is_ordered):
            raise ValueError(f"{self.owner}: bounds must have lower <= upper, but are {bounds}")
        return lower, upper

    def within(self, bounds: tuple[Side, Side]) -> Tensor:
        """The rows, without any rounding error that left the bounds."""
        rows, (lower, upper) = self.rows, bounds
        if not rows.numel():
            return rows
        least, most = torch.stack(rows.aminmax()).tolist()
        if not math.isfinite(least) or not math.isfinite(most):
            raise ValueError(f"{self.owner}: x contains NaN or infinite values")
        if isinstance(lower, Tensor) or isinstance(upper, Tensor):
            excess = float((clip(rows, bounds) - rows).abs().max())
        else:
            excess = max(lower - least, most - upper)
        if excess <= 0:
            return rows
        low, high = (torch.as_tensor(side).to(rows) for side in bounds)
        if excess > max(_DUST, torch.finfo(self.dtype).eps) * max(-least, most, 1):
            advice = (
                "If x holds pixels from 0 to 255, divide it by 255. If it"
                if least >= 0 and 100 < most <= 255
                else "If x"
            )
            raise ValueError(
                f"{self.owner}: x spans [{least:.4g}, {most:.4g}] and leaves the bounds "
                f"[{low.min():.4g}, {high.max():.4g}] by {excess:.2g}. {advice} is normalised, "
                "attack the raw inputs and move the normalisation into the model with "
                "rk.models.Normalize; otherwise pass the right `bounds`"
            )
        middle = low.nan_to_num() / 2 + high.nan_to_num() / 2
        return round_towards(clip(rows, bounds), middle, self.dtype).to(rows)

    def read_mask(self, mask: object) -> Tensor | None:
        if mask is None:
            return None
        flags = _as_tensor(self.owner, "mask", mask, None).to(self.rows.device)
        if not _broadcasts(flags.shape, self.shape):
            raise ValueError(
                f"{self.owner}: a mask of shape {tuple(flags.shape)} does not broadcast to x, "
                f"which has shape {tuple(self.shape)}"
            )
        return self._as_rows((flags != 0).expand(self.shape)).contiguous()

    def read_scale(self, scale: Numbers | None, checked: bool) -> Tensor | None:
        if scale is None:
            return None
        values = _as_tensor(self.owner, "scale", scale, self.rows.dtype)
        if checked and not ((values >= 0) & (values < math.inf)).all():
            raise ValueError(f"{self.owner}: scale must be finite and not negative")
        if len(self.shape) > 2 and values.shape == self.shape[1:2] and len(values) > 1:
            if len(values) == self.shape[-1]:
                raise ValueError(
                    f"{self.owner}: a scale of shape {tuple(values.shape)} fits both the channels "
                    f"and the last dimension of x; give it {len(self.shape) - 1} dimensions"
                )
            values = self._along_channels(values)
        return self._one_row("scale", values)

    def read_grid(
        self, levels: int | None, bounds: tuple[Side, Side], scale: Tensor | None, checked: bool
    ) -> Grid | None:
        if levels is None:
            return None
        check_counts(self.owner, 2, levels=levels)
        if levels > _MOST_LEVELS:
            raise ValueError(f"{self.owner}: levels must be at most {_MOST_LEVELS}, not {levels}")
        lower, span, scale = (
            each if isinstance(each, Tensor) else self.rows.new_full((), each)
            for each in (bounds[0], bounds[1] - bounds[0], 1.0 if scale is None else scale)
        )
        if checked and not span.isfinite().all():
            raise ValueError(
                f"{self.owner}: levels lie between the bounds, so those must be finite"
            )
        return Grid(levels, lower, span, scale, torch.finfo(self.dtype).eps)

    def _read_side(self, side: Numbers | None, absent: float) -> Side:
        if side is None or isinstance(side, Real):
            return absent if side is None else float(side)
        values = _as_tensor(self.owner, "bounds", side, self.rows.dtype)
        if values.numel() == 1 and values.is_cpu:
            return float(values)
        return self._one_row(
            "bounds", self._along_channels(values) if values.dim() == 1 else values
        )

    def _along_channels(self, values: Tensor) -> Tensor:
        return values.view(-1, *[1] * (len(self.shape) - 2))

    def _one_row(self, name: str, values: Tensor) -> Tensor:
        one_sample = (1, *self.shape[1:])
        if not _broadcasts(values.shape, one_sample):
            raise ValueError(
                f"{self.owner}: {name} of shape {tuple(values.shape)} must be one per channel or "
                f"one per feature of x, which has shape {tuple(self.shape)}"
            )
        return self._as_rows(values.to(self.rows.device).expand(one_sample)).clone()

    def _as_rows(self, batch: Tensor) -> Tensor:
        return batch.reshape(len(batch), math.prod(self.shape[1:]))


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
