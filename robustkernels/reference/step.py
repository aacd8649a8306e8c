import math
from collections.abc import Sequence

import torch
from torch import Tensor

from robustkernels.reference.common import require, widen

Numbers = float | Sequence[float] | Tensor
Bounds = tuple[Numbers | None, Numbers | None] | None


def _numbers(values: Numbers, like: Tensor) -> Tensor:
    return widen(values) if isinstance(values, Tensor) else like.new_tensor(values)


def _per_sample(values: Numbers, like: Tensor) -> Tensor:
    return _numbers(values, like).reshape(-1, *[1] * (like.dim() - 1))


def _per_channel(values: Numbers, like: Tensor) -> Tensor:
    numbers = _numbers(values, like)
    return numbers.reshape(-1, *[1] * (like.dim() - 2)) if numbers.dim() == 1 else numbers


def _norm(values: Tensor, order: float) -> Tensor:
    rows = values.reshape(len(values), -1)
    return _per_sample(torch.linalg.vector_norm(rows, order, dim=1), values)


def _normalised(values: Tensor, order: float) -> Tensor:
    """Each sample at unit norm, however large or small it is. Zero stays zero."""
    values = values.clamp(-torch.finfo(values.dtype).max, torch.finfo(values.dtype).max)
    peak = _norm(values, math.inf)
    scaled = values / peak
    return (scaled / _norm(scaled, order)).masked_fill(peak == 0, 0.0)


def _direction(grad: Tensor, mask: Tensor | None, momentum: Tensor | None, decay: float) -> Tensor:
    def allowed(values: Tensor) -> Tensor:
        return values if mask is None else values.masked_fill(widen(mask) == 0, 0.0)

    direction = allowed(widen(grad))
    if momentum is not None:
        direction = decay * widen(momentum) + _normalised(direction, 1) * direction[0].numel()
        momentum.copy_(direction.to(momentum.dtype))
    return allowed(direction)


def _store(x_adv: Tensor, x: Tensor, point: Tensor, bounds: Bounds) -> Tensor:
    lower, upper = bounds or (None, None)
    if lower is not None:
        point = point.maximum(_per_channel(lower, point))
    if upper is not None:
        point = point.minimum(_per_channel(upper, point))
    rounded = point.to(x_adv.dtype)
    if x_adv.element_size() == 2:
        # The kernels work in float32; from there, half types round towards x.
        point, x = point.float(), x.to(point.device)
        overshot = torch.where(point > x, rounded > point, rounded < point)
        rounded = torch.where(overshot, torch.nextafter(rounded, x), rounded)
    return x_adv.copy_(rounded)


def _check(op: str, x_adv: Tensor, x: Tensor, grad: Tensor, eps: Numbers) -> None:
    require(x_adv.shape == x.shape == grad.shape, op, "x_adv, x and grad must have the same shape")
    require(not isinstance(eps, (int, float)) or eps >= 0, op, "eps must be >= 0")


@torch.no_grad()
def linf_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    *,
    step_size: Numbers,
    eps: Numbers,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    momentum: Tensor | None = None,
    decay: float = 1.0,
) -> Tensor:
    """Step along the gradient's sign, project to the Linf ball, clip to the bounds."""
    _check("linf_step_", x_adv, x, grad, eps)
    if x_adv.numel() == 0:
        return x_adv
    centre, direction = widen(x), _direction(grad, mask, momentum, decay)
    sign = torch.where(direction.isnan(), direction, direction.sign())
    radius = _per_sample(eps, centre)
    moved = widen(x_adv) + _per_sample(step_size, centre) * sign
    return _store(x_adv, x, moved.clamp(centre - radius, centre + radius), bounds)


@torch.no_grad()
def l2_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    *,
    step_size: Numbers,
    eps: Numbers,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    momentum: Tensor | None = None,
    decay: float = 1.0,
) -> Tensor:
    """Step along the unit gradient, project to the L2 ball, clip to the bounds."""
    _check("l2_step_", x_adv, x, grad, eps)
    if x_adv.numel() == 0:
        return x_adv
    centre, direction = widen(x), _direction(grad, mask, momentum, decay)
    moved = widen(x_adv) + _per_sample(step_size, centre) * _normalised(direction, 2)
    radius, length = _per_sample(eps, centre), _norm(moved - centre, 2)
    projected = torch.where(length <= radius, moved, centre + (moved - centre) * (radius / length))
    return _store(x_adv, x, projected, bounds)
