"""Checks an attack's arguments, and holds them in the one form that every attack works on."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

Bound = float | Sequence[float] | Tensor | None
Bounds = tuple[Bound, Bound] | None
Budget = float | Sequence[float] | Tensor

# How far outside the bounds rounding may have put an input, as a share of the input's range.
_DUST = 1e-5


class Problem:
    """A batch to attack, as one contiguous row per sample in float32 or wider.

    `lower` and `upper` are numbers or a single row. `mask` is None or bool like `clean`.
    """

    def __init__(
        self, name: str, x: Tensor, y: Tensor | None, bounds: Bounds, mask: Tensor | None
    ) -> None:
        self.name = name
        if not isinstance(x, Tensor) or not x.is_floating_point():
            found = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name}: x must be a floating-point tensor, not {found}")
        if x.dim() == 0:
            raise ValueError(f"{name}: x needs a batch dimension")
        self.shape, self.dtype = x.shape, x.dtype
        working = torch.promote_types(x.dtype, torch.float32)
        self.clean = self._rows(x.detach().to(working)).contiguous()
        self.lower, self.upper = self._read_bounds(bounds)
        self._check_inputs()
        self.mask = self._read_mask(mask)
        self.labels = self._read_labels(y)

    @property
    def bounds(self) -> tuple[float | Tensor, float | Tensor]:
        return self.lower, self.upper

    @property
    def widest(self) -> float:
        """The largest range of any feature."""
        return float(torch.as_tensor(self.upper - self.lower).max())

    def clip(self, rows: Tensor) -> Tensor:
        return rows.clamp_min(self.lower).clamp_max_(self.upper)

    def per_sample(self, name: str, value: Budget) -> Tensor:
        """A finite, non-negative number for each sample."""
        values = torch.as_tensor(value, dtype=self.clean.dtype).detach()
        count = len(self.clean)
        if values.numel() != 1 and (values.numel() != count or len(values) != count):
            raise ValueError(
                f"{self.name}: {name} must be one number or one per sample ({count}), "
                f"but has shape {tuple(values.shape)}"
            )
        if not ((values >= 0) & (values < math.inf)).all():
            raise ValueError(f"{self.name}: {name} must be finite and not negative")
        return values.to(self.clean.device).reshape(-1).expand(count).clone()

    def radius(self, eps: Budget, norm: str) -> Tensor:
        """`eps` for each sample."""
        self.check_choice("norm", norm, ("linf", "l2"))
        radii = self.per_sample("eps", eps)
        if norm == "linf" and self.clean.numel():
            widest, largest = self.widest, float(radii.max())
            if largest > widest * (1 + _DUST):
                raise ValueError(
                    f"{self.name}: eps={largest:g} is wider than the bounds, which span "
                    f"{widest:g}. eps is in the units of x: did you mean {largest:g}/255?"
                )
        return radii

    def check_choice(self, name: str, value: object, choices: Sequence[str]) -> None:
        if value not in choices:
            raise ValueError(f"{self.name}: {name} must be one of {tuple(choices)}, not {value!r}")

    def check_counts(self, least: int, **counts: int) -> None:
        for name, count in counts.items():
            if not isinstance(count, Integral) or count < least:
                raise ValueError(f"{self.name}: {name} must be an integer >= {least}, not {count}")

    def check_sizes(self, **sizes: float) -> None:
        for name, size in sizes.items():
            if not 0 <= size < math.inf:
                raise ValueError(f"{self.name}: {name} must be finite and not negative, not {size}")

    def representable(self, rows: Tensor, clean: Tensor) -> Tensor:
        """`rows` in the caller's dtype, rounded towards `clean` so that they stay in any ball."""
        if rows.dtype == self.dtype:
            return rows
        nearest = rows.to(self.dtype)
        overshot = (nearest - clean).abs() > (rows - clean).abs()
        return torch.where(overshot, torch.nextafter(nearest, clean.to(self.dtype)), nearest)

    def result(self, rows: Tensor) -> Tensor:
        return self.representable(rows, self.clean).view(self.shape)

    def _rows(self, batch: Tensor) -> Tensor:
        return batch.reshape(len(batch), math.prod(self.shape[1:]))

    def _read_bounds(self, bounds: Bounds) -> tuple[float | Tensor, float | Tensor]:
        if bounds is None:
            return -math.inf, math.inf
        if isinstance(bounds, Real) or len(bounds) != 2:
            raise ValueError(f"{self.name}: bounds must be a pair (lower, upper), or None")
        lower, upper = self._read_bound(bounds[0], -math.inf), self._read_bound(bounds[1], math.inf)
        is_ordered = lower <= upper
        if not (is_ordered.all() if isinstance(is_ordered, Tensor) else is_ordered):
            raise ValueError(f"{self.name}: bounds must have lower <= upper, but are {bounds}")
        return lower, upper

    def _read_bound(self, side: Bound, absent: float) -> float | Tensor:
        if side is None:
            return absent
        if isinstance(side, Real):
            return float(side)
        values = torch.as_tensor(side, dtype=self.clean.dtype, device=self.clean.device).detach()
        if values.numel() == 1:
            return float(values)
        one_sample = (1, *self.shape[1:])
        if values.dim() == 1:
            values = values.view(-1, *[1] * (len(self.shape) - 2))
        if not _broadcasts(values.shape, one_sample):
            raise ValueError(
                f"{self.name}: bounds of shape {tuple(values.shape)} are neither one per channel "
                f"nor one per feature of x, which has shape {tuple(self.shape)}"
            )
        return self._rows(values.expand(one_sample)).clone()

    def _check_inputs(self) -> None:
        if not self.clean.numel():
            return
        least, most = torch.stack(self.clean.aminmax()).tolist()
        if not math.isfinite(least) or not math.isfinite(most):
            raise ValueError(f"{self.name}: x contains NaN or infinite values")
        if isinstance(self.lower, Tensor) or isinstance(self.upper, Tensor):
            excess = float((self.clip(self.clean) - self.clean).abs().max())
        else:
            excess = max(self.lower - least, most - self.upper)
        if excess > max(_DUST, torch.finfo(self.dtype).eps) * max(-least, most, 1):
            lower, upper = torch.as_tensor(self.lower).min(), torch.as_tensor(self.upper).max()
            raise ValueError(
                f"{self.name}: x spans [{least:.4g}, {most:.4g}] and leaves the bounds "
                f"[{lower:.4g}, {upper:.4g}] by {excess:.2g}. If x is normalised, attack the raw "
                "inputs and move the normalisation into the model with rk.models.Normalize; "
                "otherwise pass the right `bounds`"
            )
        if excess > 0:
            self.clean = self.representable(self.clip(self.clean), self._middle()).to(self.clean)

    def _middle(self) -> Tensor:
        """A point inside the bounds, towards which a half type can be rounded."""
        lower, upper = (torch.as_tensor(side).to(self.clean).nan_to_num() for side in self.bounds)
        return lower / 2 + upper / 2

    def _read_mask(self, mask: Tensor | None) -> Tensor | None:
        if mask is None:
            return None
        mask = torch.as_tensor(mask, device=self.clean.device)
        if not _broadcasts(mask.shape, self.shape):
            raise ValueError(
                f"{self.name}: a mask of shape {tuple(mask.shape)} does not broadcast to x, "
                f"which has shape {tuple(self.shape)}"
            )
        return self._rows((mask != 0).expand(self.shape)).contiguous()

    def _read_labels(self, y: Tensor | None) -> Tensor | None:
        if y is None:
            return None
        labels = torch.as_tensor(y, device=self.clean.device)
        if labels.is_floating_point() and labels.numel():
            raise TypeError(
                f"{self.name}: labels must be integer class indices, not {labels.dtype}. "
                "For soft or one-hot labels, pass y.argmax(1)"
            )
        if labels.shape != self.shape[:1]:
            raise ValueError(
                f"{self.name}: labels must be one class index per sample ({len(self.clean)}), "
                f"but have shape {tuple(labels.shape)}"
            )
        return labels.to(torch.int64, copy=True)


def _broadcasts(shape: Sequence[int], target: Sequence[int]) -> bool:
    pairs = zip(reversed(shape), reversed(target), strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)
