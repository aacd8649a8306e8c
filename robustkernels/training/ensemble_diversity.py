"""The training method of Wei et al. (2020)."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from robustkernels.ops.diversity import ensemble_diversity_loss
from robustkernels.training.method import Method


@dataclass(frozen=True, kw_only=True)
class EnsembleDiversity(Method):
    """``rk.ensemble_diversity_loss``, with these arguments, on ``model.branches`` of the batch.

    ``weights=None`` weighs all exits alike; the paper takes (1, 2, 3) from shallow to deep.
    """

    weights: Sequence[float] | None = None
    gamma: float = 1.0
    mu: float = 0.01
    output_weight: float = 1.0
    jitter: float = 1e-6

    def losses(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        branches = getattr(model, "branches", None)
        if not callable(branches):
            raise TypeError(
                f"EnsembleDiversity: {type(model).__name__} has no branches(x); "
                "give it exits with rk.models.MultiExit"
            )
        yield ensemble_diversity_loss(
            branches(x),
            y,
            weights=self.weights,
            gamma=self.gamma,
            mu=self.mu,
            output_weight=self.output_weight,
            jitter=self.jitter,
        )
