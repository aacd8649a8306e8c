from torch import Tensor

from robustkernels.reference.common import as_result, at_label, reduce, require, widen


def _kl(op: str, features: Tensor, reference: Tensor, temperature: float) -> Tensor:
    require(temperature > 0, op, f"temperature must be positive, not {temperature}")
    require(
        features.dim() >= 2 and features.shape == reference.shape,
        op,
        "features and reference must have the same shape, [batch, ...]",
    )
    log_p = (widen(features).flatten(1) / temperature).log_softmax(dim=1)
    log_q = (widen(reference).flatten(1) / temperature).log_softmax(dim=1)
    kl = (log_p.exp() * (log_p - log_q).masked_fill(log_p.isneginf(), 0.0)).sum(dim=1)
    # Rounding can leave a tiny negative value. Lifting it must not cut the derivatives.
    return kl - kl.detach().clamp(max=0)


def feature_kl(
    features: Tensor, reference: Tensor, *, temperature: float = 1.0, reduction: str = "mean"
) -> Tensor:
    """KL(softmax(features / T) || softmax(reference / T)) over each sample's elements."""
    op = "feature_kl"
    kl = _kl(op, features, reference, temperature)
    return as_result(reduce(op, kl, reduction), features, reference)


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
    """cross_entropy(logits, labels) + beta * feature_kl(features, reference)."""
    op = "information_bottleneck_loss"
    require(beta >= 0, op, f"beta must be >= 0, not {beta}")
    kl = _kl(op, features, reference, temperature)
    cross_entropy = -at_label(op, widen(logits).log_softmax(dim=1), labels)
    loss = cross_entropy + beta * (kl if beta else kl.clamp(max=1))  # 0 * inf would be NaN.
    return as_result(reduce(op, loss, reduction), logits, features, reference)
