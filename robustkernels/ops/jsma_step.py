from typing import Any

import torch
from torch import Tensor

from robustkernels.ops import dispatch
from robustkernels.ops.in_place import in_place
from robustkernels.ops.region import split_bounds
from robustkernels.reference import jsma_step as reference
from robustkernels.reference.step import Bounds

_kernel = dispatch.kernels.jsma_step_.default


@dispatch.fake("jsma_step_")
def _(x_adv: Tensor, *arguments: Any) -> Tensor:
    return x_adv.new_empty(x_adv.shape[:1], dtype=torch.uint8)


@in_place(reference.jsma_step_, 0)
def jsma_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    /,
    *,
    theta: float,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """One step of JSMA on rows [B, D], in place on `x_adv`. Returns which samples moved, [B].

    Of the features that still equal `x` and can move, the two with the largest positive
    `theta * grad` move by `theta`, as far as the bounds allow. Ties go to the first.

    Args:
        x_adv: the iterates, which the step moves in place.
        x: the clean inputs.
        grad: the gradient to ascend, at `x_adv`.
        theta: how far a feature moves.
        bounds: None, or two sides: each None, a number, or one per channel or per feature.
        mask: where it is 0, nothing moves.
    """
    region = *split_bounds("jsma_step_", bounds, x_adv), mask
    return _kernel(x_adv, x, grad, theta, *region).view(torch.bool)
