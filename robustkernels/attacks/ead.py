"""The elastic-net attack."""

import math
from dataclasses import dataclass
from functools import partial

from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_choice, check_sizes
from robustkernels._utils.modules import Model
from robustkernels.attacks.context import open_attack
from robustkernels.attacks.penalty import PenaltyRuns, search_for_c
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.threat import Numbers
from robustkernels.ops.penalty_step import ead_step_


@public_attack("gradient")
def ead(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    steps: int = 1000,
    search_steps: int = 9,
    c: Numbers | None = None,
    lr: float = 0.01,
    beta: float = 0.01,
    rule: str = "elastic_net",
    confidence: float = 0.0,
    abort_early: bool = True,
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """A sparse perturbation, by FISTA on L2^2 + beta L1 (Chen et al., 2018).

    A sample that is not fooled comes back clean.

    Args:
        beta: the weight of the L1 term.
        rule: keeps the success that is smallest by "elastic_net" or by "l1".
    """
    check_sizes("ead", beta=beta)
    check_choice("ead", "rule", rule, ("elastic_net", "l1"))
    with open_attack(
        "ead", model, x, y, norm="l2", targeted=targeted, passes=steps, **shared
    ) as context:
        runs = partial(_Fista, beta=beta, rule=rule)
        return search_for_c(
            context, runs, steps, lr, search_steps, c, confidence, abort_early, beta
        )


@dataclass(eq=False)
class _Fista(PenaltyRuns):
    """Success is judged at the look-ahead point, whose logits come with the gradient anyway."""

    beta: float
    rule: str

    def start(self) -> None:
        self.shrunk = self.region.clean.clone()

    def step(self, gradient: Tensor, success: Tensor, step: int) -> Tensor:
        region = self.region
        self.best_value, distance = ead_step_(
            *(self.x_adv, region.clean, gradient, self.shrunk, self.best, self.best_value, success),
            c=self.c,
            lr=self.lr * math.sqrt(1 - step / self.steps),
            beta=self.beta,
            momentum=step / (step + 3),
            rule=self.rule,
            bounds=region.bounds,
            mask=region.mask,
        )
        return distance
