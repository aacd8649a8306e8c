"""The classification losses that any method can use."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from robustkernels.ops.branch_average import branch_average
from robustkernels.ops.diversity import ensemble_diversity_loss


class Loss(Protocol):
    """Split in three, so that a method can take the loss and the logits from one pass."""

    def outputs(self, model: nn.Module, x: Tensor) -> Tensor:
        """What the loss reads of the model."""

    def logits(self, outputs: Tensor) -> Tensor:
        """``model(x)``, from those outputs."""

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean over the batch."""


@dataclass(frozen=True)
class CrossEntropy:
    """On the model's output. The other classes share ``smoothing`` of the label's weight."""

    smoothing: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.smoothing < 1:
            raise ValueError(f"CrossEntropy: smoothing must be in [0, 1), not {self.smoothing}")

    def outputs(self, model: nn.Module, x: Tensor) -> Tensor:
        return model(x)

    def logits(self, outputs: Tensor) -> Tensor:
        return outputs

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        classes = outputs.shape[1]
        # Torch spreads its share over the true class too.
        spread = self.smoothing and self.smoothing * classes / (classes - 1)
        if spread >= 1:
            raise ValueError(
                f"CrossEntropy: with {classes} classes, smoothing={self.smoothing} leaves the "
                "label no likelier than the others; use less"
            )
        return F.cross_entropy(outputs, y, label_smoothing=spread)


@dataclass(frozen=True, kw_only=True)
class Diversity:
    """``rk.ensemble_diversity_loss``, with these arguments, on ``model.branches``.

    ``weights=None`` weighs all exits alike; Wei et al. take (1, 2, 3) from shallow to deep.
    """

    weights: Sequence[float] | None = None
    gamma: float = 1.0
    mu: float = 0.01
    output_weight: float = 1.0
    jitter: float = 1e-6

    def outputs(self, model: nn.Module, x: Tensor) -> Tensor:
        branches = getattr(model, "branches", None)
        if not callable(branches):
            raise TypeError(
                f"Diversity: {type(model).__name__} has no branches(x); "
                "give it exits with rk.models.MultiExit, or use rk.models.Ensemble"
            )
        return branches(x)

    def logits(self, outputs: Tensor) -> Tensor:
        return branch_average(outputs)

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        return ensemble_diversity_loss(
            outputs,
            y,
            weights=self.weights,
            gamma=self.gamma,
            mu=self.mu,
            output_weight=self.output_weight,
            jitter=self.jitter,
        )
