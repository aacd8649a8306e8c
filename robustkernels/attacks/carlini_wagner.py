"""Carlini and Wagner's L2 attack."""

from dataclasses import dataclass

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.modules import Model
from robustkernels.attacks.context import open_attack
from robustkernels.attacks.penalty import PenaltyRuns, search_for_c
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.threat import Numbers
from robustkernels.ops.penalty_step import carlini_wagner_step_


@public_attack("gradient")
def carlini_wagner(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    steps: int = 1000,
    search_steps: int = 9,
    c: Numbers | None = None,
    lr: float = 0.01,
    confidence: float = 0.0,
    abort_early: bool = True,
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """The smallest L2 perturbation that Adam finds in tanh space (Carlini and Wagner, 2017).

    A sample that is not fooled comes back clean.
    """
    with open_attack(
        "carlini_wagner", model, x, y, norm="l2", targeted=targeted, passes=steps, **shared
    ) as context:
        return search_for_c(context, _TanhAdam, steps, lr, search_steps, c, confidence, abort_early)


@dataclass(eq=False)
class _TanhAdam(PenaltyRuns):
    overshoots = True

    def start(self) -> None:
        clean, (lower, upper) = self.region.clean, self.region.bounds
        # The atanh of a point just inside the bounds, where tanh still has a slope.
        inset = 5e-7 * (upper - lower)
        odds = (clean - lower + inset) / (upper - clean + inset)
        is_box = (torch.zeros_like(clean[:1]) + inset).isfinite()
        self.latent = torch.where(is_box, odds.log_().nan_to_num_(0) / 2, clean)
        self.mean, self.square = torch.zeros_like(odds), torch.zeros_like(odds)

    def step(self, gradient: Tensor, success: Tensor, step: int) -> Tensor:
        region = self.region
        self.best_value, distance = carlini_wagner_step_(
            *(self.x_adv, region.clean, gradient, self.latent, self.mean, self.square),
            *(self.best, self.best_value, success),
            c=self.c,
            lr=self.lr,
            step=step,
            bounds=region.bounds,
            mask=region.mask,
        )
        return distance
