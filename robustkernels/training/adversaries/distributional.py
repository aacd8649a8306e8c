"""The attack of explicit adversarial distributional training (Dong et al., 2020)."""

from dataclasses import KW_ONLY, dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from robustkernels._utils.checks import check_counts, check_sizes
from robustkernels.attacks import ActiveSamples, AttackContext
from robustkernels.engine.passes import Objective
from robustkernels.training.adversaries.adversary import Adversary


@dataclass(frozen=True)
class Distributional(Adversary):
    """Fits a distribution of Linf perturbations to each image, and draws one from it.

    A perturbation is ``eps * tanh(mean + softplus(spread) * noise)``. From zero, ``mean`` and
    ``spread`` take sign steps up the expected cross-entropy plus an entropy bonus.

    Args:
        steps: of the fit.
        samples: draws for each step's estimate.
        rate: the length of a step.
        entropy: the weight of the distribution's entropy per pixel.
    """

    _: KW_ONLY
    steps: int = 7
    samples: int = 5
    rate: float = 0.3
    entropy: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts("Distributional", 1, steps=self.steps, samples=self.samples)
        check_sizes("Distributional", rate=self.rate, entropy=self.entropy)

    @property
    def passes(self) -> int:
        return self.steps * self.samples

    def perturb(self, context: AttackContext) -> Tensor:
        region, objective = context.region, partial(_cross_entropy, context.objective("ce"))
        clean, eps = region.clean, region.eps[:, None]
        eps = eps if region.mask is None else eps * region.mask
        active, bonus = (
            ActiveSamples(context, context.samples, clean),
            self.entropy / clean.shape[1],
        )
        draw = partial(context.noise.draw, context.samples, width=clean.shape[1], normal=True)
        mean, spread = torch.zeros_like(clean), torch.zeros_like(clean)
        for step in range(self.steps):
            deviation = F.softplus(spread)
            # The entropy is log(deviation) + log(1 - squashed^2) and a constant.
            by_mean, by_deviation = torch.zeros_like(clean), self.samples * bonus / deviation
            for number in range(self.samples):
                noise = draw((step, number))
                squashed = mean.addcmul(deviation, noise).tanh_()
                free = clean.addcmul(eps, squashed)
                active.x_adv = region.clip(free)
                slope = active.ascent(objective).gradient
                slope.mul_(active.x_adv == free).mul_(eps).addcmul_(
                    slope, squashed.square(), value=-1
                )
                slope.add_(squashed, alpha=-2 * bonus)
                by_mean += slope
                by_deviation.addcmul_(slope, noise)
            mean.add_(by_mean.sign_(), alpha=self.rate)
            spread.add_(by_deviation.sign_(), alpha=self.rate)
        squashed = mean.addcmul_(F.softplus(spread), draw("last")).tanh_()
        return region.clip(clean.addcmul(eps, squashed))


def _cross_entropy(log_odds: Objective, *arguments: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """At its true scale, which matters beside the entropy: the softplus of the log-odds."""
    value, grad_output, verdict = log_odds(*arguments)
    return F.softplus(value), grad_output * value.sigmoid()[:, None], verdict
