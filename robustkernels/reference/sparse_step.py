import math

import torch
from torch import Tensor

from robustkernels.reference.common import require, widen
from robustkernels.reference.penalty_step import limits
from robustkernels.reference.step import Bounds


def _read(
    x_adv: Tensor, x: Tensor, grad: Tensor, bounds: Bounds, mask: Tensor | None
) -> tuple[Tensor, ...]:
    point, clean, slope = widen(x_adv), widen(x), widen(grad.nan_to_num(0))
    if mask is not None:
        point, slope = torch.where(widen(mask) == 0, clean, point), slope * (widen(mask) != 0)
    lower, upper = (widen(side.to(x_adv.dtype)) for side in limits(bounds, point))
    return point, clean, slope, lower, upper


def _shrinkage(sizes: Tensor, rooms: Tensor, radius: Tensor) -> Tensor:
    """The least amount >= 0 that brings `clamp(sizes - amount, 0, rooms).sum()` within `radius`."""
    # As the amount falls, a feature starts to grow at its size, and stops when it has no more room.
    kinks = torch.cat([sizes, (sizes - rooms).clamp_min(0), torch.zeros_like(radius)], 1)
    changes = torch.cat([torch.ones_like(sizes), -torch.ones_like(sizes), radius.sign()], 1)
    kinks, order = kinks.sort(dim=1, descending=True, stable=True)
    growing = changes.gather(1, order).cumsum(1)
    lengths = torch.nn.functional.pad((-kinks.diff() * growing[:, :-1]).cumsum(1), (1, 0))
    last = (lengths <= radius).sum(1, keepdim=True) - 1
    amounts = kinks - (radius - lengths) / growing.clamp_min(1)
    return amounts.gather(1, last).clamp_min(0)


@torch.no_grad()
def l1_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    step_size: Tensor,
    eps: Tensor,
    stride: Tensor,
    *,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> None:
    """Spend the step on the steepest features, and project to the L1 ball within the bounds."""
    point, clean, slope, lower, upper = _read(x_adv, x, grad, bounds, mask)
    budget, radius, push = (widen(each).reshape(-1, 1) for each in (step_size, eps, stride))
    push, scores = push.minimum(budget), slope.abs()
    costs = torch.where(slope > 0, upper - point, point - lower).clamp_min(0).minimum(push)
    ranked, order = scores.sort(dim=1, descending=True)
    level = (ranked * (costs.gather(1, order).cumsum(1) > budget)).amax(1, keepdim=True)
    spent, tied = (
        (costs * chosen).sum(1, keepdim=True) for chosen in (scores > level, scores == level)
    )
    rest = costs * (scores == level) * ((budget - spent) / tied).nan_to_num(0, 0, 0)
    shift = point + slope.sign() * torch.where(scores > level, push, rest) - clean

    rooms = torch.where(shift > 0, upper - clean, clean - lower).clamp_min(0)
    amount = _shrinkage(shift.abs(), rooms, radius.expand(len(shift), 1))
    x_adv.copy_((clean + shift.sign() * (shift.abs() - amount).clamp_min(0)).clamp(lower, upper))


@torch.no_grad()
def l0_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    step_size: Tensor,
    eps: Tensor,
    *,
    channels: int = 1,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> None:
    """Step along the gradient, clip, and keep the pixels that come nearest to the moved point."""
    require(
        channels > 0 and x.shape[1] % channels == 0, "l0_step_", "channels must divide the features"
    )
    point, clean, slope, lower, upper = _read(x_adv, x, grad, bounds, mask)
    unit = torch.where((upper > lower) & (upper - lower < math.inf), upper - lower, 1)
    direction = (slope * unit / (slope * unit).abs().amax(1, keepdim=True)).nan_to_num(0)
    moved = point + widen(step_size).reshape(-1, 1) * direction * unit
    clipped = moved.clamp(lower, upper)
    gains = (clipped - clean) * (2 * moved - clipped - clean) / unit**2
    order = gains.unflatten(1, (channels, -1)).sum(1).argsort(dim=1, descending=True, stable=True)
    is_kept = order.argsort(1) + 1 <= widen(eps).reshape(-1, 1)
    x_adv.copy_(torch.where(is_kept.repeat(1, channels), clipped, clean))
