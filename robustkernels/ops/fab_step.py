from typing import Any

from torch import Tensor

from robustkernels.ops import dispatch
from robustkernels.ops.in_place import in_place
from robustkernels.ops.region import split_bounds
from robustkernels.reference import fab_step as reference
from robustkernels.reference.step import Bounds

_kernel = dispatch.kernels.fab_step_.default


@dispatch.fake("fab_step_")
def _(*arguments: Any) -> None:
    return None


@in_place(reference.fab_step_, 0)
def fab_step_(
    x_adv: Tensor,
    x: Tensor,
    normal: Tensor,
    margin: Tensor,
    /,
    *,
    norm: str = "linf",
    overshoot: float = 0.05,
    most_bias: float = 0.1,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> None:
    """One step of FAB on rows [B, D], in place on `x_adv`.

    The boundary is the plane of points p with `margin + normal . (p - x_adv) = 0`. Let d and e be
    the shortest moves onto it from `x_adv` and from `x` that stay in the bounds, or that come as
    close as the bounds allow. With `bias = min(|d| / (|d| + |e|), most_bias)`, the new point is
    `lerp(x_adv + (1 + overshoot) d, x + (1 + overshoot) e, bias)`, clipped. A sample whose margin
    is NaN stays where it is.
    """
    region = *split_bounds("fab_step_", bounds, x_adv), mask
    _kernel(x_adv, x, normal, margin, norm, overshoot, most_bias, *region)
