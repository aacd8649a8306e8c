"""The basic iterative method."""

from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.modules import Model
from robustkernels.attacks.context import open_attack
from robustkernels.attacks.losses import AttackLoss
from robustkernels.attacks.pgd import run_pgd
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.threat import Numbers


@public_attack("gradient")
def bim(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Numbers,
    steps: int = 10,
    step_size: Numbers | None = None,
    norm: str = "linf",
    stop_on_success: bool = False,
    loss: AttackLoss = "ce",
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """Projected steps from the clean input (Kurakin et al., 2017)."""
    with open_attack(
        "bim", model, x, y, eps=eps, norm=norm, targeted=targeted, passes=steps, **shared
    ) as context:
        size = context.per_sample("step_size", step_size)
        outcome = run_pgd(context, context.samples, steps, size, loss=loss, stop=stop_on_success)
        return context.result(outcome.points)
