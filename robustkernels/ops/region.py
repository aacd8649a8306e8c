"""Turns budgets and bounds into the kernels' pairs of a number and an optional tensor."""

import functools
import math

import torch
from torch import Tensor

from robustkernels.reference.step import Bounds, Numbers


@functools.cache
def _constant(values: tuple[float, ...], device: torch.device) -> Tensor:
    # A copy to a GPU waits for it and cannot be captured. Never evicted: a graph may point here.
    return torch.tensor(values, dtype=torch.float64, device=device)


def number_or_tensor(
    op: str, name: str, value: Numbers, like: Tensor
) -> tuple[float, Tensor | None]:
    if isinstance(value, (float, int)):
        return value, None
    if isinstance(value, Tensor):
        if value.dim() == 0 and value.is_cpu and not like.is_cpu:
            return float(value), None
        return 0.0, value if value.is_floating_point() else value.double()
    try:
        if (
            name == "bounds"
            and isinstance(value, (list, tuple))
            and not torch.compiler.is_compiling()
        ):
            return 0.0, _constant(tuple(value), like.device)
        return 0.0, torch.as_tensor(value, dtype=torch.float64, device=like.device)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{op}: {name} must be numbers or a tensor, not {value!r}") from error


def split_bounds(
    op: str, bounds: Bounds, like: Tensor
) -> tuple[float, Tensor | None, float, Tensor | None]:
    if bounds is None:
        return -math.inf, None, math.inf, None
    if not isinstance(bounds, (tuple, list)) or len(bounds) != 2:
        raise ValueError(f"{op}: bounds must be (lower, upper) or None, not {bounds!r}")
    lower, upper = bounds
    if isinstance(lower, (int, float)) and isinstance(upper, (int, float)):  # Usual, so kept cheap.
        return lower, None, upper, None
    low = number_or_tensor(op, "bounds", -math.inf if lower is None else lower, like)
    return low + number_or_tensor(op, "bounds", math.inf if upper is None else upper, like)
