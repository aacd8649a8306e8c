import math

import torch
from torch import Tensor

from robustkernels.reference.common import require, widen
from robustkernels.reference.penalty_step import limits
from robustkernels.reference.step import Bounds


@torch.no_grad()
def deepfool_step_(
    x_adv: Tensor,
    normals: Tensor,
    gaps: Tensor,
    *,
    norm: str = "l2",
    overshoot: float = 0.02,
    extra: float = 0.0,
    inward: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """Step across the nearest linearised boundary, and return each normal's dual norm."""
    require(norm in ("l2", "linf"), "deepfool_step_", "norm must be 'l2' or 'linf'")
    point, w = widen(x_adv), widen(normals).transpose(0, 1)
    lower, upper = (widen(side.to(x_adv.dtype)) for side in limits(bounds, point))
    if mask is not None:
        w = w.masked_fill(widen(mask) == 0, 0)
    if inward:
        w = w.masked_fill(torch.where(w > 0, point == upper, point == lower), 0)
    lengths = torch.linalg.vector_norm(w, 2 if norm == "l2" else 1, dim=2)
    distances = (widen(gaps).T.clamp_min(0) / lengths).nan_to_num(math.inf, math.inf)
    distance, nearest = distances.min(0)
    chosen = nearest, torch.arange(len(point), device=point.device)
    unit = w[chosen] / lengths[chosen][:, None] if norm == "l2" else w[chosen].sign()
    moved = (point + unit * ((distance + extra) * (1 + overshoot))[:, None]).clamp(lower, upper)
    x_adv.copy_(torch.where(distance.isfinite()[:, None], moved, point))
    return lengths.T.to(x_adv.dtype).to(x_adv.device)
