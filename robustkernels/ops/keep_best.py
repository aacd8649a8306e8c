from typing import Any

import torch
from torch import Tensor

from robustkernels import reference
from robustkernels.ops import dispatch
from robustkernels.ops.in_place import in_place

_kernel = dispatch.kernels.keep_best_.default


@dispatch.fake("keep_best_")
def fake_standing(x_adv: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    dtypes = x_adv.dtype, torch.uint8, torch.uint8
    return tuple(x_adv.new_empty(x_adv.shape[:1], dtype=dtype) for dtype in dtypes)


@in_place(reference.keep_best_, 1)
def keep_best_(
    x_adv: Tensor,
    best: Tensor,
    value: Tensor,
    verdict: Tensor,
    best_value: Tensor,
    best_verdict: Tensor,
    running: Tensor,
    /,
    *,
    latest: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keeps each run's best iterate. Returns the new `best_value`, `best_verdict` and `running`.

    Args:
        x_adv: the iterates [B, D].
        best: takes each running row of `x_adv` that has a higher verdict, or else a higher value.
        value: of each iterate [B].
        verdict: of each iterate, as a byte. A row that is clearly fooled stops running.
        best_value: of `best`.
        best_verdict: of `best`.
        running: false for the rows that must stay as they are.
        latest: whether, at the same verdict, the later iterate wins whatever its value.
    """
    best_value, best_verdict, running = _kernel(
        x_adv, best, value, verdict, best_value, best_verdict, running, latest
    )
    return best_value, best_verdict, running.view(torch.bool)
