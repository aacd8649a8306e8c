from typing import Any

import torch
from torch import Tensor

from robustkernels.ops import dispatch
from robustkernels.ops.in_place import in_place
from robustkernels.ops.region import split_bounds
from robustkernels.reference import square_step as reference
from robustkernels.reference.step import Bounds

_kernel = dispatch.kernels.square_step_.default


@dispatch.fake("square_step_")
def _(x_adv: Tensor, *arguments: Any) -> Tensor:
    return x_adv.new_empty(x_adv.shape[:1], dtype=torch.uint8)


@in_place(reference.square_step_, 0, 2)
def square_step_(
    x_adv: Tensor,
    x: Tensor,
    best: Tensor,
    accepted: Tensor,
    eps: Tensor,
    pattern: Tensor,
    /,
    *,
    donor: Tensor | None = None,
    channels: int = 1,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """One query of Square on rows [B, D]. Returns which candidates differ from `best`, [B].

    `best` takes the `accepted` rows of `x_adv`, which then becomes `best` with a new window: the
    features where `pattern` is not 0. That and `donor` broadcast to the rows; `eps` is [B].

    Without a `donor` (Linf), the window is `x + eps * pattern`, clipped. With one (L2), each of the
    `channels` equal parts of a row points its window along its present direction plus `pattern`.
    The window's length takes in what it held, what the donor held and gives up, and the part's
    share of the budget that was unused. Every such candidate counts as different.
    """
    region = *split_bounds("square_step_", bounds, x_adv), mask
    return _kernel(x_adv, x, best, accepted, eps, pattern, donor, channels, *region).view(
        torch.bool
    )
