import math

import torch
from torch import Tensor

from robustkernels.reference.common import require, widen
from robustkernels.reference.penalty_step import limits
from robustkernels.reference.step import Bounds


def _shortest_move(
    point: Tensor, normal: Tensor, need: Tensor, norm: str, lower: Tensor, upper: Tensor
) -> Tensor:
    """Adds `need` to `normal . point`, or as much of it as the bounds allow."""
    w = normal * need.sign()
    room = torch.where(w > 0, upper - point, point - lower)
    rate = w.abs() if norm == "l2" else w.abs().sign()
    order = (room / rate).nan_to_num(math.inf, math.inf).argsort(1)
    gains = (w.abs() * room).masked_fill(w == 0, 0).gather(1, order)
    slopes = (w.abs() * rate).gather(1, order).flip(1).cumsum(1).flip(1)
    # Each guess holds the first few features at their bounds. No guess is above the true level.
    held = torch.nn.functional.pad(gains.cumsum(1)[:, :-1], (1, 0))
    guesses = ((need.abs() - held) / slopes).masked_fill(slopes == 0, 0)
    level = guesses.amax(1, keepdim=True)
    return w.sign() * torch.minimum(level * rate, room)


@torch.no_grad()
def fab_step_(
    x_adv: Tensor,
    x: Tensor,
    normal: Tensor,
    margin: Tensor,
    *,
    norm: str = "linf",
    overshoot: float = 0.05,
    most_bias: float = 0.1,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> None:
    """Mix the projections of the iterate and the clean input onto a linearised boundary."""
    require(norm in ("l2", "linf"), "fab_step_", "norm must be 'l2' or 'linf'")
    point, clean, w, need = widen(x_adv), widen(x), widen(normal), -widen(margin)[:, None]
    lower, upper = (widen(side.to(x_adv.dtype)) for side in limits(bounds, point))
    if mask is not None:
        w = w.masked_fill(widen(mask) == 0, 0)
    own = _shortest_move(point, w, need, norm, lower, upper)
    clean_need = need + (w * (point - clean)).sum(1, keepdim=True)
    other = _shortest_move(clean, w, clean_need, norm, lower, upper)
    own_length, other_length = (
        move.norm(2 if norm == "l2" else math.inf, dim=1, keepdim=True).clamp_min(1e-8)
        for move in (own, other)
    )
    bias = (own_length / (own_length + other_length)).clamp_max(most_bias)
    moved = torch.lerp(point + (1 + overshoot) * own, clean + (1 + overshoot) * other, bias)
    x_adv.copy_(torch.where(need.isnan(), point, moved.clamp(lower, upper)))
