"""The methods that minimise one classification loss, on clean images, attacked ones or both."""

from dataclasses import dataclass

from torch import Tensor, nn

from robustkernels._utils.checks import check_sizes
from robustkernels.training.adversaries.adversary import DEFAULT_EPS
from robustkernels.training.adversaries.distributional import Distributional
from robustkernels.training.adversaries.projected import PGD, FastStep
from robustkernels.training.adversaries.scatter import Scatter
from robustkernels.training.methods.losses import CrossEntropy, Diversity
from robustkernels.training.methods.method import Method


@dataclass(init=False, eq=False, kw_only=True)
class Standard(Method, name="standard"):
    """``loss`` on the clean batch or, with an ``attack``, on the adversarial one.

    Args:
        clean_weight: of the clean batch's loss beside the adversarial one's.
        settings: as for ``Method``.
    """

    clean_weight: float = 0.0

    def __post_init__(self) -> None:
        check_sizes(type(self).__name__, clean_weight=self.clean_weight)

    def objective(
        self, model: nn.Module, x: Tensor, y: Tensor, x_adv: Tensor | None = None
    ) -> Tensor:
        value = self.loss(self.loss.outputs(model, x if x_adv is None else x_adv), y)
        if x_adv is None or not self.clean_weight:
            return value
        return value + self.clean_weight * self.loss(self.loss.outputs(model, x), y)


class EnsembleDiversity(Standard, name="ensemble-diversity"):
    """The method of Wei et al. (2020). With an ``attack``, the losses of both batches are added.

    Args:
        settings: those of ``Standard`` and of ``Diversity``.
    """

    loss = Diversity()
    clean_weight = 1.0


class ADP(EnsembleDiversity, name="adp"):
    """Adaptive diversity promotion (Pang et al., 2019), for an ``rk.models.Ensemble``.

    Args:
        settings: those of ``Standard`` and of ``Diversity``.
    """

    loss = Diversity(gamma=2.0, mu=0.5, output_weight=0.0)


class PGDAT(Standard, name="pgd-at"):
    """Training on ``PGD`` batches (Madry et al., 2018).

    Args:
        settings: those of ``Standard`` and of ``PGD``.
    """

    attack = PGD(DEFAULT_EPS)


class FastAT(Standard, name="fast-at"):
    """Training on ``FastStep`` batches (Wong et al., 2020).

    Args:
        settings: those of ``Standard`` and of ``FastStep``.
    """

    attack = FastStep(DEFAULT_EPS)


class ADT(Standard, name="adt"):
    """Training on ``Distributional`` batches (Dong et al., 2020).

    Args:
        settings: those of ``Standard`` and of ``Distributional``.
    """

    attack = Distributional(DEFAULT_EPS)


class FeatureScatter(Standard, name="feature-scatter"):
    """Training on ``Scatter`` batches and smoothed labels (Zhang and Wang, 2019).

    The label keeps half its weight, so two classes need a lower ``smoothing``.

    Args:
        settings: those of ``Standard``, of ``Scatter`` and of ``CrossEntropy``.
    """

    attack = Scatter(DEFAULT_EPS)
    loss = CrossEntropy(smoothing=0.5)
