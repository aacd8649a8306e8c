import math
from collections.abc import Sequence

import torch
from torch import Tensor

from robustkernels.reference.branch_average import log_mean
from robustkernels.reference.common import (
    Branches,
    as_result,
    at_label,
    reduce,
    require,
    stack_branches,
    widen,
)


def _logdet(op: str, z: Tensor, labels: Tensor, jitter: float) -> Tensor:
    require(jitter > 0, op, f"jitter must be positive, not {jitter}")
    label_logit = at_label(op, z, labels).detach()
    is_label = torch.arange(z.shape[2], device=z.device) == labels.to(z.device)[:, None, None]
    others = z.masked_fill(is_label, -math.inf)
    peak = others.detach().amax(dim=2, keepdim=True).clamp(min=torch.finfo(z.dtype).min)
    rows = (others - peak).exp()
    # A row's largest entry is 1, unless the row is all 0.
    squared_length = rows.square().sum(dim=2, keepdim=True)
    unit = rows * squared_length.masked_fill(squared_length == 0, 1.0).rsqrt()
    gram = unit @ unit.mT + jitter * torch.eye(z.shape[1], dtype=z.dtype, device=z.device)
    logdet = torch.linalg.slogdet(gram).logabsdet
    return logdet + label_logit.clamp(-1, 1).sum(dim=1) * 0  # A NaN at the label shows too.


def logdet_diversity(
    logits: Branches, labels: Tensor, *, jitter: float = 1e-6, reduction: str = "mean"
) -> Tensor:
    """logdet(U U^T + jitter I); row n of U is softmax n without the label, at unit length."""
    op = "logdet_diversity"
    stacked = stack_branches(op, logits)
    return as_result(reduce(op, _logdet(op, widen(stacked), labels, jitter), reduction), stacked)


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
    """output_weight L_CE + L_BE - gamma H - mu L_DS."""
    op = "ensemble_diversity_loss"
    stacked = stack_branches(op, logits)
    z = widen(stacked)
    if isinstance(weights, Tensor):
        w = widen(weights)
    else:
        listed = [1.0] * z.shape[1] if weights is None else list(weights)
        require(min(listed) >= 0 < max(listed), op, "weights must be >= 0, and not all 0")
        w = z.new_tensor(listed)
    require(w.shape == z.shape[1:2], op, "weights must have one entry per branch")

    log_p = z.log_softmax(dim=2)
    label_log_p = at_label(op, log_p, labels)
    loss = -(w * label_log_p.masked_fill((w == 0) & label_log_p.isneginf(), 0.0)).sum(dim=1)
    if output_weight != 0:
        loss = loss - output_weight * log_mean(label_log_p)
    mixture = (w[:, None] * log_p.exp()).mean(dim=1)
    entropy = -(mixture * mixture.clamp(min=1e-150).log()).sum(dim=1)
    loss = loss - gamma * entropy - mu * _logdet(op, z, labels, jitter)
    return as_result(reduce(op, loss, reduction), stacked)
