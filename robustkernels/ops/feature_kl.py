from typing import Any

import torch
from torch import Tensor

from robustkernels.ops import dispatch
from robustkernels.reference import feature_kl as reference_kl
from robustkernels.reference import information_bottleneck_loss as reference_bottleneck

_backward_kernel = dispatch.kernels.feature_kl_backward.default
_SAVED_PER_SAMPLE = 8


def _fake_results(reduction: str, autocast: bool, *inputs: Tensor) -> tuple[Tensor, Tensor]:
    shape = (inputs[0].shape[0], _SAVED_PER_SAMPLE)
    saved = inputs[0].new_empty(shape, dtype=dispatch.working_dtype(*inputs))
    return dispatch.fake_loss(reduction, autocast, *inputs), saved


@dispatch.fake("feature_kl")
def _(features: Tensor, reference: Tensor, *settings: Any) -> tuple[Tensor, Tensor]:
    return _fake_results(settings[-2], settings[-1], features, reference)


@dispatch.fake("information_bottleneck_loss")
def _(
    logits: Tensor, labels: Tensor, features: Tensor, reference: Tensor, *settings: Any
) -> tuple[Tensor, Tensor]:
    return _fake_results(settings[-2], settings[-1], features, reference, logits)


@dispatch.fake("feature_kl_backward")
def _(grad_output: Tensor, saved: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(
        torch.empty_like(each) if others[-1] >> bit & 1 else others[0].new_empty(0)
        for bit, each in enumerate(others[:3])
    )


def _kernel_gradients(
    grad_output: Tensor, arguments: tuple[Any, ...], features: bool, reference: bool, logits: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    found = _backward_kernel(grad_output, *arguments, features + 2 * reference + 4 * logits)
    return (
        found[0] if features else None,
        found[1] if reference else None,
        found[2] if logits else None,
    )


def _save_kl(ctx: Any, inputs: tuple[Any, ...], saved: Tensor | None) -> None:
    ctx.save_for_backward(saved, inputs[0], inputs[1])
    ctx.settings = inputs[2:4]


def _backward_kl(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    tensors, (temperature, reduction) = ctx.saved_tensors, ctx.settings
    if torch.is_grad_enabled():
        features, reference = dispatch.reference_gradients(
            lambda f, r: reference_kl(f, r, temperature=temperature, reduction=reduction),
            tensors[1:],
            grad_output,
        )
    else:
        wanted, arguments = ctx.needs_input_grad, (*tensors, None, None, 1.0, *ctx.settings)
        features, reference, _ = _kernel_gradients(
            grad_output, arguments, wanted[0], wanted[1], False
        )
    return features, reference, None, None, None


def _save_bottleneck(ctx: Any, inputs: tuple[Any, ...], saved: Tensor | None) -> None:
    ctx.save_for_backward(saved, inputs[2], inputs[3], inputs[0], inputs[1])
    ctx.settings = inputs[4:7]


def _backward_bottleneck(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    tensors, (beta, temperature, reduction) = ctx.saved_tensors, ctx.settings
    if torch.is_grad_enabled():
        features, reference, logits = dispatch.reference_gradients(
            lambda f, r, z: reference_bottleneck(
                z, tensors[4], f, r, beta=beta, temperature=temperature, reduction=reduction
            ),
            tensors[1:4],
            grad_output,
        )
    else:
        wanted = ctx.needs_input_grad
        features, reference, logits = _kernel_gradients(
            grad_output, tensors + ctx.settings, wanted[2], wanted[3], wanted[0]
        )
    return logits, None, features, reference, None, None, None, None


_kl = dispatch.differentiable("feature_kl", _save_kl, _backward_kl)
_bottleneck = dispatch.differentiable(
    "information_bottleneck_loss", _save_bottleneck, _backward_bottleneck
)


def feature_kl(
    features: Tensor, reference: Tensor, *, temperature: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """KL(softmax(features / T) || softmax(reference / T)) over each sample's elements.

    Both are [B, ...], and each gets a gradient if it asks for one. Per sample, with `log_p` and
    `log_q` the flattened log-softmaxes: `(log_p.exp() * (log_p - log_q)).sum()`.

    Args:
        features: [B, ...].
        reference: of the same shape as `features`.
        temperature: divides the features before their softmax.
        reduction: "mean", "sum" or "none".
    """
    dispatch.require_tensor("feature_kl", "features", features)
    dispatch.require_tensor("feature_kl", "reference", reference)
    if not dispatch.has_kernel(features):
        return reference_kl(features, reference, temperature=temperature, reduction=reduction)
    return _kl(features, reference, temperature, reduction, dispatch.is_autocast(features))


def information_bottleneck_loss(
    logits: Tensor,
    labels: Tensor,
    features: Tensor,
    reference: Tensor,
    *,
    beta: float,
    temperature: float = 1.0,
    reduction: str = "mean",
) -> Tensor:
    """`cross_entropy(logits, labels) + beta * feature_kl(features, reference)`, per sample.

    Args:
        logits: [B, C].
        labels: class indices [B].
        features: [B, ...].
        reference: of the same shape as `features`.
        beta: the weight of the KL term.
        temperature: divides the features before their softmax.
        reduction: "mean", "sum" or "none".
    """
    op = "information_bottleneck_loss"
    dispatch.require_tensor(op, "logits", logits)
    dispatch.require_tensor(op, "labels", labels)
    dispatch.require_tensor(op, "features", features)
    dispatch.require_tensor(op, "reference", reference)
    tensors = logits, labels, features, reference
    if not dispatch.has_kernel(features):
        return reference_bottleneck(
            *tensors, beta=beta, temperature=temperature, reduction=reduction
        )
    return _bottleneck(*tensors, beta, temperature, reduction, dispatch.is_autocast(features))
