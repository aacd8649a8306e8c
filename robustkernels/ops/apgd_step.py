from typing import Any

import torch
from torch import Tensor

from robustkernels import reference
from robustkernels.ops import dispatch
from robustkernels.ops.in_place import in_place
from robustkernels.ops.keep_best import fake_standing
from robustkernels.ops.region import split_bounds
from robustkernels.reference.step import Bounds

_kernel = dispatch.kernels.apgd_step_.default
_PROGRESS_COLUMNS = 5


@dispatch.fake("apgd_step_")
def _(x_adv: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    return *fake_standing(x_adv), x_adv.new_empty(x_adv.shape[0], _PROGRESS_COLUMNS)


def initial_progress(step_size: Tensor) -> Tensor:
    """The `progress` of runs that begin with this step size. The first review is lenient."""
    zeros = torch.zeros_like(step_size)
    return torch.stack([step_size, zeros, zeros, zeros, torch.ones_like(step_size)], 1)


@in_place(reference.apgd_step_, 0, 3, 4, 5)
def apgd_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    previous: Tensor,
    best: Tensor,
    best_grad: Tensor,
    value: Tensor,
    verdict: Tensor,
    best_value: Tensor,
    best_verdict: Tensor,
    running: Tensor,
    progress: Tensor,
    eps: Tensor,
    /,
    *,
    norm: str = "linf",
    first: bool = False,
    interval: int = 0,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One step of APGD on rows [B, D]. Returns what `keep_best_` does, and the new `progress`.

    Args:
        x_adv: the iterates. Those that are still running move, with a momentum of 0.25.
        x: the clean inputs.
        grad: the gradient at `x_adv`.
        previous: the iterates before, which this step updates.
        best: as in `keep_best_`.
        best_grad: the gradient at `best`, which this step updates.
        value: as in `keep_best_`.
        verdict: as in `keep_best_`.
        best_value: as in `keep_best_`.
        best_verdict: as in `keep_best_`.
        running: as in `keep_best_`.
        progress: [B, 5]: the step size, the last value, the best value at the last review, the
            steps since then that raised the value, and whether that review halved the step.
        eps: each row's radius.
        norm: "linf" or "l2".
        first: whether this is the run's first step, which has no momentum.
        interval: above 0, this step reviews the last so many. If at most three quarters of them
            raised the value, or the best has stalled, the step halves and starts from `best`.
        bounds: as in `linf_step_`.
        mask: as in `linf_step_`.
    """
    best_value, best_verdict, running, progress = _kernel(
        *(x_adv, x, grad, previous, best, best_grad, value, verdict),
        *(best_value, best_verdict, running, progress, eps, norm, first, interval),
        *split_bounds("apgd_step_", bounds, x_adv),
        mask,
    )
    return best_value, best_verdict, running.view(torch.bool), progress
