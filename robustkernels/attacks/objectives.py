"""What the gradient attacks ascend."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from robustkernels.attacks.engine import Engine, Objective
from robustkernels.ops.attack_loss import attack_loss

Loss = str | Callable[[Tensor, Tensor], Tensor]

# The log-odds have cross-entropy's direction, and do not vanish on a confident prediction.
_FUSED = {"ce": "log_odds", "margin": "margin", "dlr": "dlr"}


def make_objective(engine: Engine, loss: Loss, targeted: bool) -> Objective:
    """A function of (logits, labels), or for "kl" of (logits, labels, clean logits)."""
    name = engine.problem.name
    fused = partial(attack_loss, targeted=targeted, tolerance=engine.tolerance)
    if callable(loss):
        return partial(_own_loss, name, loss, -1 if targeted else 1, fused)
    engine.problem.check_choice("loss", loss, (*_FUSED, "kl"))
    if loss != "kl":
        return partial(fused, kind=_FUSED[loss])
    if targeted:
        raise ValueError(f'{name}: loss="kl" moves away from the clean output, and has no target')
    return partial(_divergence, fused)


def _own_loss(
    name: str,
    loss: Callable[[Tensor, Tensor], Tensor],
    sign: int,
    margin: Objective,
    logits: Tensor,
    labels: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    leaf = logits.detach().requires_grad_()
    with torch.enable_grad():
        value = sign * loss(leaf, labels)
        if value.shape not in ((), labels.shape):
            raise ValueError(
                f"{name}: the loss must give one value per sample, or their sum or mean, "
                f"but gave shape {tuple(value.shape)}"
            )
        (seed,) = torch.autograd.grad(value.sum(), leaf)
    margins, _, success = margin(logits, labels)
    # A reduced loss cannot rank one sample's restarts, so the margin does.
    return value.detach().to(margins) if value.dim() else margins, seed, success


def _divergence(
    margin: Objective, logits: Tensor, labels: Tensor, clean_logits: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """KL(clean || adversarial). Its gradient, q - p, is rescaled so as not to underflow."""
    log_p, log_q = clean_logits.log_softmax(1), logits.log_softmax(1)
    value = (log_p.exp() * (log_p - log_q)).nan_to_num(0).sum(1)
    top = log_p.argmax(1, keepdim=True)
    log_p, log_q = log_p.scatter(1, top, -torch.inf), log_q.scatter(1, top, -torch.inf)
    peak = torch.maximum(log_p, log_q).amax(1, keepdim=True)
    seed = (log_q - peak).exp() - (log_p - peak).exp()
    seed.scatter_(1, top, -seed.sum(1, keepdim=True))
    return value, seed, margin(logits, labels)[2]
