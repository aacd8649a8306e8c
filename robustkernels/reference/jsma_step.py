import torch
from torch import Tensor

from robustkernels.reference.common import require, widen
from robustkernels.reference.penalty_step import limits
from robustkernels.reference.step import Bounds


@torch.no_grad()
def jsma_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    *,
    theta: float,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Move the two most salient unused features by theta, and say which samples moved."""
    require(theta != 0, "jsma_step_", "theta must not be 0")
    shifted = (widen(x) + theta).clamp(*limits(bounds, widen(x))).to(x.dtype).to(x.device)
    saliency = grad if theta > 0 else -grad
    usable = (x_adv == x) & (shifted != x) & (saliency > 0)
    if mask is not None:
        usable &= mask != 0
    order = saliency.masked_fill(~usable, 0).argsort(dim=1, descending=True, stable=True)
    chosen = usable & torch.zeros_like(usable).scatter(1, order[:, :2], True)
    x_adv.copy_(torch.where(chosen, shifted, x_adv))
    return chosen.any(1)
