from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from robustkernels import reference
from robustkernels._utils.torch_private import increment_version
from robustkernels.ops import dispatch
from robustkernels.ops.region import number_or_tensor, split_bounds
from robustkernels.reference.step import Bounds, Numbers

_linf_kernel = dispatch.kernels.linf_step_.default
_l2_kernel = dispatch.kernels.l2_step_.default


@dispatch.fake("linf_step_")
@dispatch.fake("l2_step_")
def _(*arguments: Any) -> None:
    return None


def _step(
    op: str,
    kernel: Callable[..., None],
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    step_size: Numbers,
    eps: Numbers,
    bounds: Bounds,
    mask: Tensor | None,
    momentum: Tensor | None,
    decay: float,
) -> Tensor:
    dispatch.require_tensor(op, "x_adv", x_adv)
    dispatch.require_tensor(op, "x", x)
    dispatch.require_tensor(op, "grad", grad)
    written = (x_adv,) if momentum is None else (x_adv, momentum)
    if mask is not None:
        dispatch.require_tensor(op, "mask", mask)
    if momentum is not None:
        dispatch.require_tensor(op, "momentum", momentum)
    if (x_adv.requires_grad or written[-1].requires_grad) and torch.is_grad_enabled():
        raise RuntimeError(
            f"{op}: {'x_adv' if x_adv.requires_grad else 'momentum'} requires grad, but the step "
            "writes it in place and is not differentiable; call it under torch.no_grad()"
        )
    if not dispatch.has_kernel(x_adv):
        settings = {"bounds": bounds, "mask": mask, "momentum": momentum, "decay": decay}
        return getattr(reference, op)(x_adv, x, grad, step_size=step_size, eps=eps, **settings)
    kernel(
        x_adv,
        x,
        grad,
        *number_or_tensor(op, "step_size", step_size, x_adv),
        *number_or_tensor(op, "eps", eps, x_adv),
        *split_bounds(op, bounds, x_adv),
        mask,
        momentum,
        decay,
    )
    if not torch.compiler.is_compiling():
        increment_version(written)
    return x_adv


def linf_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    *,
    step_size: Numbers,
    eps: Numbers,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    momentum: Tensor | None = None,
    decay: float = 1.0,
) -> Tensor:
    """One Linf attack step, in place on `x_adv`, which it returns. Tensors are [B, ...].

    Equivalent to `x_adv.add_(step_size * grad.sign()).clamp_(x - eps, x + eps).clamp_(*bounds)`.

    Args:
        x_adv: the iterates, which the step moves in place.
        x: the clean inputs.
        grad: the gradient to ascend, at `x_adv`.
        step_size: a number, or one per sample.
        eps: the radius: a number, or one per sample.
        bounds: None, or two sides: each None, a number, or one per channel or per feature.
        mask: where it is 0, nothing moves.
        momentum: becomes `decay * momentum + grad / mean(abs(grad))`, and stands in for `grad`.
        decay: the share of the momentum that is kept.
    """
    return _step(
        "linf_step_", _linf_kernel, x_adv, x, grad, step_size, eps, bounds, mask, momentum, decay
    )


def l2_step_(
    x_adv: Tensor,
    x: Tensor,
    grad: Tensor,
    *,
    step_size: Numbers,
    eps: Numbers,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    momentum: Tensor | None = None,
    decay: float = 1.0,
) -> Tensor:
    """One L2 attack step, in place on `x_adv`, which it returns.

    Per sample, with `d = x_adv + step_size * grad / grad.norm() - x`, it sets `x_adv` to
    `(x + d * min(1, eps / d.norm())).clamp(*bounds)`. A zero gradient only projects and clips.

    Args:
        x_adv: the iterates, which the step moves in place.
        x: the clean inputs.
        grad: the gradient to ascend, at `x_adv`.
        step_size: a number, or one per sample.
        eps: the radius: a number, or one per sample.
        bounds: None, or two sides: each None, a number, or one per channel or per feature.
        mask: where it is 0, nothing moves.
        momentum: becomes `decay * momentum + grad / mean(abs(grad))`, and stands in for `grad`.
        decay: the share of the momentum that is kept.
    """
    return _step(
        "l2_step_", _l2_kernel, x_adv, x, grad, step_size, eps, bounds, mask, momentum, decay
    )
