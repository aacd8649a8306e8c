"""The attack of explicit adversarial distributional training (Dong et al., 2020)."""

from dataclasses import KW_ONLY, dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from robustkernels._utils.torch_private import untraced
from robustkernels.ops.attack_loss import attack_loss
from robustkernels.training.adversaries.adversary import Adversary, check_counts, check_sizes


@dataclass(frozen=True)
class Distributional(Adversary):
    """Fits a distribution of Linf perturbations to each image, and draws one from it.

    A perturbation is ``eps * tanh(mean + softplus(spread) * noise)``. From zero, ``mean`` and
    ``spread`` take ``steps`` sign steps of ``rate`` up the expected cross-entropy plus ``entropy``
    times the distribution's entropy per pixel, both estimated from ``samples`` draws.
    """

    _: KW_ONLY
    steps: int = 7
    samples: int = 5
    rate: float = 0.3
    entropy: float = 0.01

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, steps=self.steps, samples=self.samples)
        check_sizes(self, rate=self.rate, entropy=self.entropy)

    @untraced
    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        with self._engine(model, x, y, self.steps * self.samples) as engine:
            problem, labels = engine.problem, engine.labels(targeted=False)
            clean, eps = problem.clean, problem.radius(self._radii(x), "linf")[:, None]
            bonus = self.entropy / clean.shape[1]
            mean, spread = torch.zeros_like(clean), torch.zeros_like(clean)
            for _ in range(self.steps):
                deviation = F.softplus(spread)
                # The entropy is log(deviation) + log(1 - squashed^2) and a constant.
                by_mean, by_deviation = torch.zeros_like(clean), self.samples * bonus / deviation
                for _ in range(self.samples):
                    noise = torch.randn_like(clean)
                    squashed = mean.addcmul(deviation, noise).tanh_()
                    free = clean.addcmul(eps, squashed)
                    x_adv = problem.clip(free)
                    slope = engine.ascent(_cross_entropy, x_adv, labels).gradient
                    slope.mul_(x_adv == free).mul_(eps).addcmul_(slope, squashed.square(), value=-1)
                    slope.add_(squashed, alpha=-2 * bonus)
                    by_mean += slope
                    by_deviation.addcmul_(slope, noise)
                mean.add_(by_mean.sign_(), alpha=self.rate)
                spread.add_(by_deviation.sign_(), alpha=self.rate)
            squashed = mean.addcmul_(F.softplus(spread), torch.randn_like(clean)).tanh_()
            return problem.result(problem.clip(clean.addcmul(eps, squashed)))


def _cross_entropy(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """At its true scale, which matters beside the entropy: the softplus of the log-odds."""
    log_odds, gradient, success = attack_loss(logits, labels, kind="log_odds")
    return F.softplus(log_odds), gradient * log_odds.sigmoid()[:, None], success
