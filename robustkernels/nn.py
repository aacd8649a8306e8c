"""The fused losses as modules, and a layer that gives a step a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels.ops.diversity import ensemble_diversity_loss
from robustkernels.ops.feature_kl import feature_kl, information_bottleneck_loss
from robustkernels.reference.common import Branches

__all__ = ["EnsembleDiversityLoss", "FeatureKLLoss", "InformationBottleneckLoss"]


class EnsembleDiversityLoss(nn.Module):
    """See `robustkernels.ensemble_diversity_loss`. A tensor of weights moves with the module.

    Args:
        weights: one for each branch; by default, all 1.
        gamma: the weight of the entropy.
        mu: the weight of the log-determinant.
        output_weight: the weight of the branch average's cross-entropy.
        jitter: added to the Gram matrix's diagonal.
        reduction: "mean", "sum" or "none".
    """

    weights: Sequence[float] | Tensor | None

    def __init__(
        self,
        weights: Sequence[float] | Tensor | None = None,
        *,
        gamma: float = 1.0,
        mu: float = 0.01,
        output_weight: float = 1.0,
        jitter: float = 1e-6,
        reduction: str = "mean",
    ) -> None:
        super().__init__()
        if isinstance(weights, Tensor) and not isinstance(weights, nn.Parameter):
            self.register_buffer("weights", weights)
        else:
            self.weights = weights
        self.gamma, self.mu, self.output_weight = gamma, mu, output_weight
        self.jitter, self.reduction = jitter, reduction

    def forward(self, logits: Branches, labels: Tensor) -> Tensor:
        return ensemble_diversity_loss(
            logits,
            labels,
            weights=self.weights,
            gamma=self.gamma,
            mu=self.mu,
            output_weight=self.output_weight,
            jitter=self.jitter,
            reduction=self.reduction,
        )


class FeatureKLLoss(nn.Module):
    """See `robustkernels.feature_kl`.

    Args:
        temperature: divides the features before their softmax.
        reduction: "mean", "sum" or "none".
    """

    def __init__(self, temperature: float = 1.0, *, reduction: str = "mean") -> None:
        super().__init__()
        self.temperature, self.reduction = temperature, reduction

    def forward(self, features: Tensor, reference: Tensor) -> Tensor:
        return feature_kl(
            features, reference, temperature=self.temperature, reduction=self.reduction
        )


class InformationBottleneckLoss(nn.Module):
    """See `robustkernels.information_bottleneck_loss`.

    Args:
        beta: the weight of the KL term.
        temperature: divides the features before their softmax.
        reduction: "mean", "sum" or "none".
    """

    def __init__(self, beta: float, *, temperature: float = 1.0, reduction: str = "mean") -> None:
        super().__init__()
        self.beta, self.temperature, self.reduction = beta, temperature, reduction

    def forward(
        self, logits: Tensor, labels: Tensor, features: Tensor, reference: Tensor
    ) -> Tensor:
        return information_bottleneck_loss(
            logits,
            labels,
            features,
            reference,
            beta=self.beta,
            temperature=self.temperature,
            reduction=self.reduction,
        )


class StraightThrough(nn.Module):
    """A step that has no useful gradient, such as rounding or JPEG, with the identity's instead.

    Args:
        step: a function or module that keeps the shape of its input. It may use NumPy.
    """

    def __init__(self, step: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self.step = step

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            result = torch.as_tensor(self.step(x.detach().clone())).to(x)
        if result.shape != x.shape:
            raise ValueError(
                f"StraightThrough: the step must keep the shape {tuple(x.shape)}, but gave "
                f"{tuple(result.shape)}. Leave any resizing outside it"
            )
        return result + (x - x.detach())
