from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from robustkernels import reference
from robustkernels.ops import dispatch
from robustkernels.reference.common import Branches

_backward_kernel = dispatch.kernels.diversity_backward.default
_backward_in_place = dispatch.kernels.diversity_backward_.default


@dispatch.fake("logdet_diversity")
@dispatch.fake("ensemble_diversity_loss")
def _(logits: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    reduction, autocast, with_gradient = others[-3:]
    shape = logits.shape if with_gradient else (0, *logits.shape[1:])
    gradient = logits.new_empty(shape, dtype=dispatch.working_dtype(logits))
    return dispatch.fake_loss(reduction, autocast, logits), gradient


@dispatch.fake("diversity_backward")
def _(grad_output: Tensor, logits: Tensor, gradient: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


@dispatch.fake("diversity_backward_")
def _(gradient: Tensor, grad_output: Tensor) -> None:
    return None


def _differentiable(name: str, formula: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`formula` takes the kernel's arguments up to `reduction`."""

    def save(ctx: Any, inputs: tuple[Any, ...], gradient: Tensor | None) -> None:
        ctx.save_for_backward(inputs[0], inputs[1], gradient)
        ctx.settings = inputs[2:-2]

    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        logits, labels, gradient = ctx.saved_tensors
        # A graph that was exported without gradients has none saved.
        if torch.is_grad_enabled() or gradient.shape != logits.shape:
            (result,) = dispatch.reference_gradients(
                lambda z: formula(z, labels, *ctx.settings), [logits], grad_output
            )
        elif gradient.dtype == logits.dtype and dispatch.may_reuse_extra(ctx, grad_output):
            _backward_in_place(gradient, grad_output)
            result = gradient
        else:
            result = _backward_kernel(grad_output, logits, gradient)
        return (result,) + (None,) * (len(ctx.settings) + 3)

    return dispatch.differentiable(name, save, backward)


def _logdet_formula(logits: Tensor, labels: Tensor, jitter: float, reduction: str) -> Tensor:
    return reference.logdet_diversity(logits, labels, jitter=jitter, reduction=reduction)


def _ensemble_formula(
    logits: Tensor, labels: Tensor, tensor: Tensor | None, weights: Sequence[float], *settings: Any
) -> Tensor:
    names = ("gamma", "mu", "output_weight", "jitter", "reduction")
    return reference.ensemble_diversity_loss(
        logits, labels, weights=weights or tensor, **dict(zip(names, settings, strict=True))
    )


_logdet = _differentiable("logdet_diversity", _logdet_formula)
_ensemble = _differentiable("ensemble_diversity_loss", _ensemble_formula)


def logdet_diversity(
    logits: Branches, labels: Tensor, *, jitter: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """How much the branches differ on the wrong classes: 0 if orthogonal, and lower if alike.

    Per sample this is
    `logdet(U @ U.T + jitter * eye(N))`, where row n of U is branch n's softmax without the label's
    entry, scaled to unit length.

    Args:
        logits: [B, N, C], or a sequence of N tensors [B, C].
        labels: class indices [B].
        jitter: added to the Gram matrix's diagonal.
        reduction: "mean", "sum" or "none".
    """
    z = dispatch.stack_branches("logdet_diversity", logits)
    dispatch.require_tensor("logdet_diversity", "labels", labels)
    if not dispatch.has_kernel(z):
        return _logdet_formula(z, labels, jitter, reduction)
    with_gradient = z.requires_grad and torch.is_grad_enabled()
    return _logdet(z, labels, jitter, reduction, dispatch.is_autocast(z), with_gradient)


def ensemble_diversity_loss(
    logits: Branches,
    labels: Tensor,
    *,
    weights: Sequence[float] | Tensor | None = None,
    gamma: float = 1.0,
    mu: float = 0.01,
    output_weight: float = 1.0,
    jitter: float = 1e-6,
    reduction: str = "mean",
) -> Tensor:
    """Cross-entropy for an ensemble, with rewards for entropy and diversity.

    Per sample, with p_n the softmax of branch n:

        output_weight * cross_entropy(branch_average(logits), label)
        + sum(weights[n] * cross_entropy(logits[n], label))
        - gamma * entropy(mean(weights[n] * p_n))
        - mu * logdet_diversity(logits, label)

    Args:
        logits: [B, N, C], or a sequence of N tensors [B, C].
        labels: class indices [B].
        weights: one for each branch; by default, all 1.
        gamma: the weight of the entropy.
        mu: the weight of the log-determinant.
        output_weight: the weight of the branch average's cross-entropy.
        jitter: added to the Gram matrix's diagonal.
        reduction: "mean", "sum" or "none".
    """
    op = "ensemble_diversity_loss"
    z = dispatch.stack_branches(op, logits)
    dispatch.require_tensor(op, "labels", labels)
    tensor, listed = None, []
    if isinstance(weights, Tensor):
        tensor = weights if weights.is_floating_point() else weights.float()
    elif weights is not None:
        if not hasattr(weights, "__len__") or len(weights) == 0:
            raise ValueError(f"{op}: weights must have one entry per branch, not {weights!r}")
        listed = list(weights)
    arguments = (z, labels, tensor, listed, gamma, mu, output_weight, jitter, reduction)
    grad_enabled = torch.is_grad_enabled()
    # The kernel makes no gradient for the weights.
    if not dispatch.has_kernel(z) or (tensor is not None and tensor.requires_grad and grad_enabled):
        return _ensemble_formula(*arguments)
    return _ensemble(*arguments, dispatch.is_autocast(z), z.requires_grad and grad_enabled)
