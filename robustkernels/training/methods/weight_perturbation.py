"""Adversarial weight perturbation (Wu et al., 2020)."""

import torch
from torch import Tensor, nn
from torch.func import functional_call

from robustkernels.training.methods.passes import Function, Pass


def at_worst_weights(objective: Function, size: float, model: nn.Module, *inputs: Tensor) -> Tensor:
    """``objective`` after each matrix and filter has moved up it by ``size`` times its own norm.

    The model's weights are never changed, and get the gradient at the moved ones.
    """
    run = Pass(model, objective)
    weights = {name: w for name, w in run.named_parameters() if w.requires_grad and w.dim() > 1}
    probes = {name: weight.detach().requires_grad_() for name, weight in weights.items()}
    # On copies, so that BatchNorm counts the batch once.
    buffers = {name: buffer.clone() for name, buffer in run.named_buffers()}
    value = functional_call(run, (probes, buffers), inputs)
    slopes = torch.autograd.grad(value, list(probes.values()), materialize_grads=True)
    moved = {}
    for (name, weight), slope in zip(weights.items(), slopes, strict=True):
        # A slope of zero, or one that overflowed in float16, moves nothing.
        shift = slope * (size * weight.detach().norm() / slope.norm())
        moved[name] = weight + shift.nan_to_num_(0, 0, 0)
    return functional_call(run, moved, inputs)
