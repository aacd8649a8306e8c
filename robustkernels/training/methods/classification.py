"""The methods that minimise one classification loss, on clean images, attacked ones or both."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from robustkernels.training.adversaries.adversary import DEFAULT_EPS, Attack, Radius, check_sizes
from robustkernels.training.adversaries.distributional import Distributional
from robustkernels.training.adversaries.projected import PGD, FastStep
from robustkernels.training.adversaries.scatter import Scatter
from robustkernels.training.methods.losses import CrossEntropy, Diversity, Loss
from robustkernels.training.methods.method import Method


class Standard(Method):
    """``loss`` on the clean batch.

    With an ``attack``: on the adversarial batch, plus ``clean_weight`` times that on the clean one.
    """

    def __init__(
        self,
        *,
        attack: Attack | None = None,
        loss: Loss | None = None,
        clean_weight: float = 0.0,
        awp: float = 0.0,
    ) -> None:
        super().__init__(attack=attack, loss=loss, awp=awp)
        check_sizes(self, clean_weight=clean_weight)
        self.clean_weight = clean_weight

    def objective(
        self, model: nn.Module, x: Tensor, y: Tensor, x_adv: Tensor | None = None
    ) -> Tensor:
        value = self.loss(self.loss.outputs(model, x if x_adv is None else x_adv), y)
        if x_adv is None or not self.clean_weight:
            return value
        return value + self.clean_weight * self.loss(self.loss.outputs(model, x), y)


class EnsembleDiversity(Standard):
    """The method of Wei et al. (2020): the ``Diversity`` loss with these settings.

    With an ``attack``, the losses of the clean and the adversarial batch are added.
    """

    def __init__(
        self,
        *,
        weights: Sequence[float] | None = None,
        attack: Attack | None = None,
        clean_weight: float = 1.0,
        awp: float = 0.0,
        **settings: float,
    ) -> None:
        loss = Diversity(weights=None if weights is None else tuple(weights), **settings)
        super().__init__(attack=attack, loss=loss, clean_weight=clean_weight, awp=awp)


class ADP(EnsembleDiversity):
    """Adaptive diversity promotion (Pang et al., 2019), for an ``rk.models.Ensemble``."""

    def __init__(self, *, gamma: float = 2.0, mu: float = 0.5, **settings: Any) -> None:
        super().__init__(**{"gamma": gamma, "mu": mu, "output_weight": 0.0, **settings})


class _WithOwnAttack(Standard):
    """Keywords besides ``loss``, ``clean_weight`` and ``awp`` go to the attack."""

    _attack: Any
    _loss: Loss = CrossEntropy()

    def __init__(
        self,
        eps: Radius = DEFAULT_EPS,
        *,
        loss: Loss | None = None,
        clean_weight: float = 0.0,
        awp: float = 0.0,
        **settings: Any,
    ) -> None:
        attack, loss = self._attack(eps, **settings), loss or self._loss
        super().__init__(attack=attack, loss=loss, clean_weight=clean_weight, awp=awp)


class PGDAT(_WithOwnAttack):
    """Training on ``PGD(eps, **settings)`` batches (Madry et al., 2018)."""

    _attack = PGD


class FastAT(_WithOwnAttack):
    """Training on ``FastStep(eps, **settings)`` batches (Wong et al., 2020)."""

    _attack = FastStep


class ADT(_WithOwnAttack):
    """Training on ``Distributional(eps, **settings)`` batches (Dong et al., 2020)."""

    _attack = Distributional


class FeatureScatter(_WithOwnAttack):
    """Training on ``Scatter(eps, **settings)`` batches and smoothed labels (Zhang and Wang, 2019).

    The label keeps half its weight, which leaves nothing to learn from two classes: for those, pass
    ``loss=CrossEntropy(smoothing=...)`` with less.
    """

    _attack = Scatter
    _loss = CrossEntropy(smoothing=0.5)
