import math

import torch
from torch import Tensor

from robustkernels.reference.common import require, widen
from robustkernels.reference.step import Bounds, _per_channel


def limits(bounds: Bounds, like: Tensor) -> tuple[Tensor, Tensor]:
    lower, upper = bounds or (None, None)
    return (
        _per_channel(-math.inf if lower is None else lower, like),
        _per_channel(math.inf if upper is None else upper, like),
    )


def _keep_best(
    x_adv: Tensor, best: Tensor, best_size: Tensor, size: Tensor, success: Tensor
) -> Tensor:
    size = size.to(best_size.dtype).to(best_size.device)
    is_better = success & (size < best_size)
    best.copy_(torch.where(is_better[:, None], x_adv, best))
    return torch.where(is_better, size, best_size)


def _slope(change: Tensor, grad: Tensor, c: Tensor, success: Tensor) -> Tensor:
    """The gradient of |change|^2 + c hinge. `grad` ascends the margin; success ends the hinge."""
    weight = widen(c) * (1 - widen(success))
    return (2 * change - weight[:, None] * widen(grad)).clamp(-1e18, 1e18)


def _move(x_adv: Tensor, x: Tensor, point: Tensor, mask: Tensor | None) -> None:
    x_adv.copy_(point if mask is None else torch.where(widen(mask) == 0, widen(x), point))


@torch.no_grad()
def carlini_wagner_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    latent: Tensor,
    mean: Tensor,
    square: Tensor,
    best: Tensor,
    best_size: Tensor,
    success: Tensor,
    *,
    c: Tensor,
    lr: float,
    step: int,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Keep `x_adv` if it is the best so far, then take one Adam step in tanh space."""
    change = widen(x_adv) - widen(x)
    distance = change.square().sum(1)
    new_size = _keep_best(x_adv, best, best_size, distance, success)

    lower, upper = limits(bounds, change)
    half, is_box = (upper - lower) / 2, (upper - lower).isfinite()
    slope = _slope(change, grad, c, success)
    slope = torch.where(is_box, slope * half / widen(latent).cosh().square(), slope)
    new_mean = 0.9 * widen(mean) + 0.1 * slope
    new_square = 0.999 * widen(square) + 0.001 * slope.square()
    spread = (new_square / (1 - 0.999 ** (step + 1))).sqrt() + 1e-8
    moved = widen(latent) - lr * new_mean / (1 - 0.9 ** (step + 1)) / spread
    moved = torch.where(is_box, moved, moved.clamp(lower, upper))
    for state, value in ((latent, moved), (mean, new_mean), (square, new_square)):
        state.copy_(value)
    _move(x_adv, x, torch.where(is_box, lower + half * (1 + moved.tanh()), moved), mask)
    return new_size, distance.to(new_size.dtype).to(x.device)


@torch.no_grad()
def ead_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    shrunk: Tensor,
    best: Tensor,
    best_size: Tensor,
    success: Tensor,
    *,
    c: Tensor,
    lr: float,
    beta: float,
    momentum: float,
    rule: str = "elastic_net",
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Keep `x_adv` if it is the best so far, then take one FISTA step."""
    require(rule in ("elastic_net", "l1"), "ead_step_", "rule must be 'elastic_net' or 'l1'")
    centre = widen(x)
    change = widen(x_adv) - centre
    l1 = change.abs().sum(1)
    distance = change.square().sum(1) + beta * l1
    new_size = _keep_best(x_adv, best, best_size, l1 if rule == "l1" else distance, success)

    lower, upper = limits(bounds, change)
    descended = change - lr * _slope(change, grad, c, success)
    point = (centre + torch.nn.functional.softshrink(descended, beta)).clamp(lower, upper)
    ahead = (point + momentum * (point - widen(shrunk))).clamp(lower, upper)
    _move(shrunk, x, point, mask)
    _move(x_adv, x, ahead, mask)
    return new_size, distance.to(new_size.dtype).to(x.device)
