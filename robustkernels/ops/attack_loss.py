from typing import Any

import torch
from torch import Tensor

from robustkernels.ops import dispatch
from robustkernels.ops.region import number_or_tensor
from robustkernels.reference.attack_loss import FOOLED
from robustkernels.reference.attack_loss import graded_attack_loss as _reference

_kernel = dispatch.kernels.attack_loss.default


@dispatch.fake("attack_loss")
def _(logits: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    gradient = logits.new_empty(logits.shape, dtype=dispatch.working_dtype(logits))
    samples = logits.shape[:1]
    return gradient.new_empty(samples), gradient, logits.new_empty(samples, dtype=torch.uint8)


def attack_loss(
    logits: Tensor,
    labels: Tensor,
    *,
    kind: str = "margin",
    targeted: bool = False,
    rivals: Tensor | None = None,
    confidence: float | Tensor = 0.0,
    tolerance: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """From logits [B, C]: the value to ascend [B], its gradient [B, C], and success [B].

    With z_y the label's logit, `kind` is
    - "margin": max(others) - z_y;
    - "log_odds": logsumexp(others) - z_y, which has cross-entropy's direction;
    - "dlr": the margin over z_(1) - z_(3), the largest logit less the third. With a target or a
      rival, z_(3) becomes the mean of the third and fourth. With two classes it is the margin.

    `targeted` negates the value. `rivals` names one class for each sample to stand for the others.
    Success means that the margin, negated if `targeted`, exceeds `confidence` plus `tolerance`
    times the larger of its two logits in size. Results are float32 or wider, outside autograd.

    Args:
        logits: [B, C].
        labels: the true classes, or the targets if `targeted`.
        kind: "margin", "log_odds" or "dlr".
        targeted: whether to move towards `labels`.
        rivals: a class for each sample to measure the margin against.
        confidence: the margin that success needs, for all samples or for each.
        tolerance: the further margin, relative to the logits.
    """
    value, gradient, verdict = graded_attack_loss(
        logits, labels, kind, targeted, rivals, confidence, tolerance
    )
    return value, gradient, verdict == FOOLED


def graded_attack_loss(
    logits: Tensor,
    labels: Tensor,
    kind: str,
    targeted: bool,
    rivals: Tensor | None,
    confidence: float | Tensor,
    tolerance: float,
) -> tuple[Tensor, Tensor, Tensor]:
    """`attack_loss`, with a verdict in place of success. The reference describes its grades."""
    dispatch.require_tensor("attack_loss", "logits", logits)
    dispatch.require_tensor("attack_loss", "labels", labels)
    if not dispatch.has_kernel(logits):
        return _reference(logits, labels, kind, targeted, rivals, confidence, tolerance)
    needed = number_or_tensor("attack_loss", "confidence", confidence, logits)
    with torch.no_grad():
        return _kernel(logits, labels, kind, targeted, rivals, *needed, tolerance)
