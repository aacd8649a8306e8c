"""TRADES (Zhang et al., 2019)."""

from dataclasses import dataclass

from torch import Tensor, nn

from robustkernels._utils.checks import check_sizes
from robustkernels.ops.feature_kl import feature_kl
from robustkernels.training.adversaries.adversary import DEFAULT_EPS
from robustkernels.training.adversaries.projected import PGD
from robustkernels.training.methods.method import Method


@dataclass(init=False, eq=False, kw_only=True)
class TRADES(Method, name="trades"):
    """``loss`` on the clean batch, plus ``beta`` times KL(clean || adversarial) of the outputs.

    Args:
        beta: the weight of the KL term.
        settings: those of ``Method`` and of ``PGD``.
    """

    attack = PGD(DEFAULT_EPS, loss="kl")
    beta: float = 6.0

    def __post_init__(self) -> None:
        check_sizes("TRADES", beta=self.beta)

    def objective(self, model: nn.Module, x: Tensor, y: Tensor, x_adv: Tensor) -> Tensor:
        # One way for both: a compiled pass overwrites statistics that an eager one has saved.
        outputs, attacked = self.loss.outputs(model, x), self.loss.outputs(model, x_adv)
        divergence = feature_kl(self.loss.logits(outputs), self.loss.logits(attacked))
        return self.loss(outputs, y) + self.beta * divergence
