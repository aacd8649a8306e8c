"""What the attacks ascend. Each is an `Objective`: it gives a value, its gradient and a verdict."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from robustkernels.ops.attack_loss import graded_attack_loss
from robustkernels.reference.attack_loss import MARGINAL

AttackLoss = str | Callable[[Tensor, Tensor], Tensor]

# The log-odds have cross-entropy's direction, and do not vanish on a confident prediction.
FUSED_KINDS = {"ce": "log_odds", "margin": "margin", "dlr": "dlr"}


@dataclass(frozen=True, eq=False)
class FusedLoss:
    kind: str
    targeted: bool
    tolerance: float
    confidence: float = 0.0

    def __call__(
        self, logits: Tensor, samples: Tensor, labels: Tensor, target_classes: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        return graded_attack_loss(
            logits,
            labels,
            self.kind,
            self.targeted,
            target_classes,
            self.confidence,
            self.tolerance,
        )


@dataclass(frozen=True, eq=False)
class BoundaryMargin:
    """For attacks that end at the boundary: each sample must pass it by a fixed slack."""

    exact: FusedLoss
    needed: Tensor  # The confidence plus that slack, for each sample of the batch.

    def __call__(
        self, logits: Tensor, samples: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        lead, grad_output, verdict = self.exact(logits, samples, labels)
        return (
            lead,
            grad_output,
            torch.where(lead <= self.needed[samples], verdict.clamp_max(MARGINAL), verdict),
        )


@dataclass(eq=False)
class CallersLoss:
    """The function always gets the whole batch, as it may hold data for each sample."""

    owner: str
    function: Callable[[Tensor, Tensor], Tensor]
    margin: FusedLoss
    labels: Tensor
    latest_logits: Tensor | None = field(default=None, init=False)
    may_wait = True  # So it is never captured in a graph.

    def __call__(
        self, logits: Tensor, samples: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        leaf = logits.detach().requires_grad_()
        if self.latest_logits is None:
            self.latest_logits = leaf.detach()[:1].expand(len(self.labels), -1)
        with torch.enable_grad():
            whole = self.latest_logits.index_copy(0, samples, leaf)
            self.latest_logits = whole.detach().clone()
            value = (-1 if self.margin.targeted else 1) * self.function(whole, self.labels)
            if value.shape not in ((), self.labels.shape):
                raise ValueError(
                    f"{self.owner}: the loss must give one value per sample, or their sum or mean, "
                    f"but gave shape {tuple(value.shape)}"
                )
            (grad_output,) = torch.autograd.grad(value.sum(), leaf)
        margins, _, verdict = self.margin(logits, samples, labels)
        # A reduced loss cannot rank one sample's restarts, so the margin does.
        return value.detach()[samples].to(margins) if value.dim() else margins, grad_output, verdict


@dataclass(frozen=True, eq=False)
class Divergence:
    """KL(clean || adversarial). Its gradient, q - p, is rescaled so as not to underflow."""

    margin: FusedLoss
    clean_log_probabilities: Tensor

    def __call__(
        self, logits: Tensor, samples: Tensor, labels: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        log_p, log_q = self.clean_log_probabilities[samples], logits.log_softmax(1)
        value = (log_p.exp() * (log_p - log_q)).nan_to_num(0).sum(1)
        top = log_p.argmax(1, keepdim=True)
        log_p, log_q = log_p.scatter(1, top, -torch.inf), log_q.scatter(1, top, -torch.inf)
        peak = torch.maximum(log_p, log_q).amax(1, keepdim=True)
        q = (log_q - peak).exp()
        grad_output = q - (log_p - peak).exp()
        # In a half type the logits can round to the clean ones. Such a row leaves its top class.
        grad_output = torch.where(grad_output.any(1, keepdim=True), grad_output, q)
        grad_output.scatter_(1, top, -grad_output.sum(1, keepdim=True))
        return value, grad_output, self.margin(logits, samples, labels)[2]
