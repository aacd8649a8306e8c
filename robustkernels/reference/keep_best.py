import torch
from torch import Tensor

from robustkernels.reference.attack_loss import FOOLED


def is_improvement(
    value: Tensor, verdict: Tensor, best_value: Tensor, best_verdict: Tensor, latest: bool = False
) -> Tensor:
    return (verdict > best_verdict) | ((verdict == best_verdict) & ((value > best_value) | latest))


@torch.no_grad()
def keep_best_(
    x_adv: Tensor,
    best: Tensor,
    value: Tensor,
    verdict: Tensor,
    best_value: Tensor,
    best_verdict: Tensor,
    running: Tensor,
    *,
    latest: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Keep each running row's better iterate, and stop the rows that are clearly fooled."""
    improved = running & is_improvement(value, verdict, best_value, best_verdict, latest)
    best.copy_(torch.where(improved[:, None], x_adv, best))
    return (
        torch.where(improved, value, best_value).to(x_adv.dtype),
        torch.where(improved, verdict, best_verdict),
        running & (verdict < FOOLED),
    )
