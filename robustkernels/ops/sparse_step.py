from typing import Any

from torch import Tensor

from robustkernels import reference
from robustkernels.ops import dispatch
from robustkernels.ops.in_place import in_place
from robustkernels.ops.region import split_bounds
from robustkernels.reference.step import Bounds

_l1_kernel = dispatch.kernels.l1_step_.default
_l0_kernel = dispatch.kernels.l0_step_.default


@dispatch.fake("l1_step_")
@dispatch.fake("l0_step_")
def _(*arguments: Any) -> None:
    return None


@in_place(reference.l1_step_, 0)
def l1_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    step_size: Tensor,
    eps: Tensor,
    stride: Tensor,
    /,
    *,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> None:
    """One step in L1, and then the nearest point of the ball that lies within the bounds.

    Features move along the sign of `grad`, the steepest first, until `step_size` is spent. Each is
    charged only for the part of its move that stays within the bounds. Those that tie for the last
    place share what is left.

    Args:
        x_adv: the iterates [B, D], which it writes. They may lie outside the bounds.
        x: the clean rows.
        grad: the direction in which to ascend. A NaN counts as 0.
        step_size: for each sample. 0 only projects.
        eps: each sample's radius.
        stride: for each sample, how far a feature moves, or `step_size` if that is less.
        bounds: as in `linf_step_`.
        mask: features where it is 0 take their clean values.
    """
    _l1_kernel(
        x_adv, x, grad, step_size, eps, stride, *split_bounds("l1_step_", bounds, x_adv), mask
    )


@in_place(reference.l0_step_, 0)
def l0_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    step_size: Tensor,
    eps: Tensor,
    /,
    *,
    channels: int = 1,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> None:
    """One step along `grad`, and then the nearest point within the bounds that changes few pixels.

    Each feature is measured in units of its range, if that is finite. Of pixels that tie, the
    first are kept.

    Args:
        x_adv: the iterates [B, D], which it writes. They may lie outside the bounds.
        x: the clean rows.
        grad: the direction in which to ascend. A NaN counts as 0.
        step_size: for each sample, how far the steepest feature moves. 0 only projects.
        eps: for each sample, the most pixels that may change.
        channels: a row is so many runs of pixels. With 1, each feature is a pixel.
        bounds: as in `linf_step_`.
        mask: features where it is 0 take their clean values.
    """
    _l0_kernel(
        x_adv, x, grad, step_size, eps, channels, *split_bounds("l0_step_", bounds, x_adv), mask
    )
