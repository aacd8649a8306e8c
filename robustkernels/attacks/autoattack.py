"""AutoAttack's standard protocol."""

from collections.abc import Callable
from functools import partial

from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.modules import Model
from robustkernels.attacks.apgd import run_apgd
from robustkernels.attacks.context import AttackContext, open_attack
from robustkernels.attacks.fab import run_fab
from robustkernels.attacks.norms import DENSE_NORMS, norm_name
from robustkernels.attacks.public import Kind, Shared, public_attack
from robustkernels.attacks.square import run_square
from robustkernels.attacks.threat import Numbers

STANDARD_STAGES: dict[str, tuple[Kind, Callable[[AttackContext], object]]] = {
    "apgd-ce": ("gradient", partial(run_apgd, loss="ce", steps=100)),
    "apgd-t": ("gradient", partial(run_apgd, loss="dlr", target_count=9, steps=100)),
    "fab-t": ("gradient", partial(run_fab, target_count=9, steps=100)),
    "square": ("black-box", partial(run_square, queries=5000)),
}


@public_attack("gradient")
def autoattack(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Numbers,
    norm: str = "linf",
    **shared: Unpack[Shared],
) -> Tensor:
    """APGD-CE, APGD-T, FAB-T and Square, each on what the others left (Croce and Hein, 2020).

    A sample that is not fooled comes back clean. ``rk.evaluate(..., protocol="autoattack")`` runs
    the same on a whole data set, and gives a report.

    Args:
        norm: "linf" or "l2".
    """
    norm = norm_name("autoattack", norm, DENSE_NORMS)
    with open_attack("autoattack", model, x, y, eps=eps, norm=norm, **shared) as context:
        for _, run in STANDARD_STAGES.values():
            run(context)
        return context.result()
