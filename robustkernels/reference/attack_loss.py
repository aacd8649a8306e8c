import math

import torch
from torch import Tensor

from robustkernels.reference.common import require, widen

KINDS = ("log_odds", "margin", "dlr")
# The verdicts, in rising order. MARGINAL is a success so narrow that the rounding of another batch
# might undo it. A NaN among the logits fools the model, but reaches no target.
ROBUST, MARGINAL, FOOLED, NOT_A_NUMBER = range(4)


def _spread(logits: Tensor, has_target: bool) -> Tensor | float:
    """DLR's denominator. Of equal logits, the first ranks higher."""
    classes = logits.shape[1]
    if classes == 2:
        return 1.0
    ranked = logits.sort(dim=1, descending=True, stable=True).values
    low = (ranked[:, 2] + ranked[:, 3]) / 2 if has_target and classes > 3 else ranked[:, 2]
    return ranked[:, 0] - low + 1e-12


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
    """The value that an attack ascends, its gradient, and whether the attack has succeeded."""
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
    """The value, its gradient, and the verdict as a byte."""
    require(kind in KINDS, "attack_loss", f"kind must be one of {KINDS}, not {kind!r}")
    sign = -1 if targeted else 1
    with torch.enable_grad():
        z = widen(logits.detach()).clone().requires_grad_()
        column = labels.to(z.device, torch.int64)[:, None]
        own, others = z.gather(1, column)[:, 0], z.scatter(1, column, -math.inf)
        best_other = others.gather(1, others.argmax(1, keepdim=True))[:, 0]
        if rivals is not None:
            rival = z.gather(1, rivals.to(column)[:, None])[:, 0]
        else:
            rival = others.logsumexp(1) if kind == "log_odds" else best_other
        value = sign * (rival - own)
        if kind == "dlr":
            value = value / _spread(z, targeted or rivals is not None)
        (gradient,) = torch.autograd.grad(value.sum(), z)
    needed = widen(confidence) if isinstance(confidence, Tensor) else confidence
    size = torch.maximum(own.abs(), best_other.abs()).nan_to_num(0, 0)
    lead = sign * (best_other - own).detach()
    wins_tie = sign * (column[:, 0] - others.argmax(1)) > 0  # Of equal logits, the first counts.
    verdict = torch.where((lead > needed) | ((lead == needed) & wins_tie), MARGINAL, ROBUST)
    verdict = torch.where(lead > needed + tolerance * size, FOOLED, verdict)
    verdict = torch.where(z.isnan().any(1), ROBUST if targeted else NOT_A_NUMBER, verdict)
    working = torch.promote_types(logits.dtype, torch.float32)
    return (
        value.detach().to(working).to(logits.device),
        gradient.to(working).to(logits.device),
        verdict.to(logits.device, torch.uint8),
    )
