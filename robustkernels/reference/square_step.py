import torch
from torch import Tensor

from robustkernels.reference.common import require, widen
from robustkernels.reference.penalty_step import limits
from robustkernels.reference.step import Bounds


@torch.no_grad()
def square_step_(
    x_adv: Tensor,
    x: Tensor,
    best: Tensor,
    accepted: Tensor,
    eps: Tensor,
    pattern: Tensor,
    *,
    donor: Tensor | None = None,
    channels: int = 1,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Keep the accepted candidates, make the next ones, and say which differ from the best."""
    is_whole = channels >= 1 and x.shape[1] % channels == 0
    require(is_whole, "square_step_", "channels must divide the features")
    best.copy_(torch.where(accepted[:, None] != 0, x_adv, best))

    def planes(rows: Tensor) -> Tensor:
        return widen(rows.expand_as(x)).unflatten(1, (channels, -1))

    def length(values: Tensor) -> Tensor:
        return values.norm(dim=2, keepdim=True)

    shift, radius = planes(best) - planes(x), widen(eps).view(-1, 1, 1)
    window = planes(pattern) != 0
    allowed = window if mask is None else window & (planes(mask) != 0)
    if donor is None:
        inside, outside = radius * planes(pattern) * allowed, planes(best)
    else:
        gives = planes(donor) != 0
        unused = (radius**2 - shift.square().sum((1, 2), keepdim=True)).clamp_min(0)
        budget = (length(shift * (window | gives)) ** 2 + unused / channels).sqrt()
        bump = (shift / (length(shift * window) + 1e-12) + planes(pattern)) * allowed
        inside = bump * budget / (length(bump) + 1e-12)
        outside = torch.where(gives, planes(x), planes(best))
    moved = (widen(x) + inside.flatten(1)).clamp(*limits(bounds, widen(x)))
    x_adv.copy_(torch.where(window.flatten(1), moved, outside.flatten(1)))
    return (x_adv != best).any(1) | (donor is not None)
