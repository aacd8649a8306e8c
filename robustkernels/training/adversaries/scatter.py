"""The attack of Feature Scatter (Zhang and Wang, 2019)."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from robustkernels._utils.checks import check_counts
from robustkernels.attacks import AttackContext
from robustkernels.training.adversaries.adversary import Adversary

# Costs reach 2, and exp(-2 / regularization) must stay well inside float64.
_LEAST_REGULARIZATION = 0.005


@dataclass(frozen=True)
class Scatter(Adversary):
    """From a uniform start, one Linf step of eps that moves the batch's logits from the clean ones.

    It uses no labels. The distance is the cost of the Sinkhorn plan, with one minus the cosine as
    the cost of a pair.

    Args:
        regularization: the weight of the plan's entropy.
        iterations: of Sinkhorn's algorithm.
    """

    _: KW_ONLY
    regularization: float = 0.01
    iterations: int = 50

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts("Scatter", 1, iterations=self.iterations)
        if not self.regularization >= _LEAST_REGULARIZATION:
            raise ValueError(
                f"Scatter: regularization must be at least {_LEAST_REGULARIZATION}, "
                f"not {self.regularization}"
            )

    @property
    def passes(self) -> int:
        return 2

    def perturb(self, context: AttackContext) -> Tensor:
        region, samples = context.region, context.samples
        x_adv = context.random_start(samples, "scatter")
        slope = partial(self._distance_gradient, clean_logits=context.logits(samples, region.clean))
        # A sign step is the same whatever the scale.
        gradient = context.engine.batch_gradient(slope, region.searched_inputs(x_adv))
        return region.step_(x_adv, gradient, region.eps)

    def _distance_gradient(self, logits: Tensor, clean_logits: Tensor) -> Tensor:
        """With the plan held fixed, which at its optimum changes nothing to first order."""
        anchors, directions = F.normalize(clean_logits.double()), F.normalize(logits.double())
        plan = sinkhorn_plan(1 - directions @ anchors.T, self.regularization, self.iterations)
        pull = plan @ anchors
        # Only each row's direction matters to a sign step, so 1 / |logits| is left out.
        return (directions * (pull * directions).sum(1, keepdim=True) - pull).to(logits.dtype)


def sinkhorn_plan(cost: Tensor, regularization: float, iterations: int) -> Tensor:
    """The entropic transport plan for a square ``cost``, scaled so that each row sums to 1."""
    kernel = (cost / -regularization).exp_()
    rows = torch.ones_like(kernel[0])
    for _ in range(iterations):
        columns = (rows @ kernel).reciprocal_()
        rows = (kernel @ columns).reciprocal_()
    return kernel.mul_(rows[:, None]).mul_(columns)
