"""The fast gradient sign method."""

from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.modules import Model
from robustkernels.attacks.context import open_attack
from robustkernels.attacks.losses import AttackLoss
from robustkernels.attacks.pgd import run_pgd
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.threat import Numbers


@public_attack("one-step")
def fgsm(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Numbers,
    norm: str = "linf",
    loss: AttackLoss = "ce",
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """One step of length ``eps`` (Goodfellow et al., 2015)."""
    with open_attack(
        "fgsm", model, x, y, eps=eps, norm=norm, targeted=targeted, passes=1, **shared
    ) as context:
        return context.result(
            run_pgd(context, context.samples, 1, context.region.eps, loss=loss).points
        )
