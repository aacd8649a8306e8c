"""TRADES (Zhang et al., 2019)."""

from functools import partial
from typing import Any

from torch import Tensor, nn

from robustkernels.ops.feature_kl import feature_kl
from robustkernels.training.adversaries.adversary import Attack, Radius, check_sizes
from robustkernels.training.adversaries.projected import PGD
from robustkernels.training.methods.losses import Loss
from robustkernels.training.methods.method import Method, chosen_attack


class TRADES(Method):
    """``loss`` on the clean batch, plus ``beta`` times KL(clean || adversarial) of the outputs.

    Unless one is given, the attack is ``PGD(eps, loss="kl", **settings)``; eps is 8/255 by default.
    """

    def __init__(
        self,
        eps: Radius | None = None,
        *,
        beta: float = 6.0,
        attack: Attack | None = None,
        loss: Loss | None = None,
        awp: float = 0.0,
        **settings: Any,
    ) -> None:
        attack = chosen_attack(self, attack, partial(PGD, loss="kl"), eps, settings)
        super().__init__(attack=attack, loss=loss, awp=awp)
        check_sizes(self, beta=beta)
        self.beta = beta

    def objective(self, model: nn.Module, x: Tensor, y: Tensor, x_adv: Tensor) -> Tensor:
        # One way for both: a compiled pass overwrites statistics that an eager one has saved.
        outputs, attacked = self.loss.outputs(model, x), self.loss.outputs(model, x_adv)
        divergence = feature_kl(self.loss.logits(outputs), self.loss.logits(attacked))
        return self.loss(outputs, y) + self.beta * divergence
