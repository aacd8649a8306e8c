"""The one-step attack of Fast-AT (Wong et al., 2020)."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustkernels.ops.step import linf_step_
from robustkernels.reference.step import Bounds


def fast_at_batch(
    model: nn.Module, x: Tensor, y: Tensor, *, eps: float, step_size: float, bounds: Bounds
) -> Tensor:
    """A uniform start in the Linf ball, then one projected sign step up the cross-entropy.

    Unlike ``rk.attacks``, it leaves the model in train mode, as its authors do.
    """
    x = x.detach()
    x_adv = torch.empty_like(x).uniform_(-eps, eps).add_(x)
    linf_step_(x_adv, x, x, step_size=0.0, eps=eps, bounds=bounds)  # only clips the start
    loss = F.cross_entropy(model(x_adv.requires_grad_()), y, reduction="sum")
    (grad,) = torch.autograd.grad(loss, x_adv)
    return linf_step_(x_adv.detach(), x, grad, step_size=step_size, eps=eps, bounds=bounds)
