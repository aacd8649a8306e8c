"""Precision, reductions and checks that the reference ops share."""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

Branches = Tensor | Sequence[Tensor]


def require(condition: bool, op: str, message: str) -> None:
    if not condition:
        raise ValueError(f"{op}: {message}")


def widen(tensor: Tensor) -> Tensor:
    """`tensor` in float64, which Apple's GPUs leave to the CPU."""
    return (tensor.cpu() if tensor.is_mps else tensor).double()


def as_result(value: Tensor, *inputs: Tensor) -> Tensor:
    """`value` in the inputs' promoted dtype, but in no half type under autocast."""
    dtype = functools.reduce(torch.promote_types, [each.dtype for each in inputs])
    device = inputs[0].device
    if device.type != "meta" and torch.is_autocast_enabled(device.type):
        dtype = torch.promote_types(dtype, torch.float32)
    return value.to(dtype).to(device)


def reduce(op: str, losses: Tensor, reduction: str) -> Tensor:
    require(
        reduction in ("mean", "sum", "none"),
        op,
        f"reduction must be 'mean', 'sum' or 'none', not {reduction!r}",
    )
    return losses if reduction == "none" else getattr(losses, reduction)()


def stack_branches(op: str, logits: Branches) -> Tensor:
    stacked = logits if isinstance(logits, Tensor) else torch.stack(list(logits), dim=1)
    require(
        stacked.dim() == 3 and stacked.shape[2] >= 2,
        op,
        "logits must have shape [batch, branches, classes], with at least 2 classes",
    )
    return stacked


def at_label(op: str, values: Tensor, labels: Tensor) -> Tensor:
    """values[b, ..., labels[b]]"""
    require(
        not labels.is_floating_point() and labels.shape == values.shape[:1],
        op,
        "labels must hold one class index per sample",
    )
    index = labels.to(values.device, torch.int64).view(-1, *[1] * (values.dim() - 1))
    return values.gather(-1, index.expand(*values.shape[:-1], 1)).squeeze(-1)
