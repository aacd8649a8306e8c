"""The momentum iterative method."""

from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_sizes
from robustkernels._utils.modules import Model
from robustkernels.attacks.context import open_attack
from robustkernels.attacks.losses import AttackLoss
from robustkernels.attacks.pgd import run_pgd
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.threat import Numbers


@public_attack("gradient")
def mim(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Numbers,
    steps: int = 10,
    step_size: Numbers | None = None,
    norm: str = "linf",
    decay: float = 1.0,
    stop_on_success: bool = False,
    loss: AttackLoss = "ce",
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """BIM along the momentum of the normalised gradient (Dong et al., 2018).

    Args:
        decay: the share of the momentum that each step keeps.
    """
    check_sizes("mim", decay=decay)
    with open_attack(
        "mim", model, x, y, eps=eps, norm=norm, targeted=targeted, passes=steps, **shared
    ) as context:
        size = context.per_sample("step_size", step_size)
        outcome = run_pgd(
            context, context.samples, steps, size, loss=loss, stop=stop_on_success, decay=decay
        )
        return context.result(outcome.points)
