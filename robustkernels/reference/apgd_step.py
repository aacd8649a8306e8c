import torch
from torch import Tensor

from robustkernels.reference.common import require, widen
from robustkernels.reference.keep_best import is_improvement, keep_best_
from robustkernels.reference.step import Bounds, l2_step_, linf_step_


@torch.no_grad()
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
    *,
    norm: str = "linf",
    first: bool = False,
    interval: int = 0,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Keep the best iterate, review the step size, and move with momentum."""
    require(norm in ("linf", "l2"), "apgd_step_", f"norm must be 'linf' or 'l2', not {norm!r}")
    improved = running & is_improvement(value, verdict, best_value, best_verdict)
    best_value, best_verdict, running = keep_best_(
        x_adv, best, value, verdict, best_value, best_verdict, running
    )
    best_grad.copy_(torch.where((improved & running)[:, None], grad, best_grad))

    step_size, last_value, reviewed_value, rises, was_halved = progress.unbind(1)
    rises = rises if first else rises + (value > last_value)
    halves = torch.zeros_like(running)
    if interval:
        halves = ((was_halved == 0) & (best_value <= reviewed_value)) | (rises <= 0.75 * interval)
        rises, was_halved = torch.zeros_like(rises), halves.to(rises)
    if first or interval:
        reviewed_value = best_value
    step_size = torch.where(halves, step_size / 2, step_size)

    start = widen(torch.where(halves[:, None], best, x_adv))
    slope = torch.where(halves[:, None], best_grad, grad).to(start)
    step_, centre = linf_step_ if norm == "linf" else l2_step_, x.to(start)
    moved = step_(
        start.clone(), centre, slope, step_size=step_size, eps=eps, bounds=bounds, mask=mask
    )
    if not first:
        moved = start + 0.75 * (moved - start) + 0.25 * (start - previous.to(start))
    step_(moved, centre, slope, step_size=0.0, eps=eps, bounds=bounds, mask=mask)
    previous.copy_(torch.where(running[:, None], start.to(previous), previous))
    x_adv.copy_(torch.where(running[:, None], moved.to(x_adv), x_adv))
    progress = torch.stack([step_size, value, reviewed_value, rises, was_halved], 1)
    return best_value, best_verdict, running, progress.to(x_adv.dtype)
