"""The classification losses that any method can use."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from robustkernels.ops.branch_average import branch_average
from robustkernels.ops.diversity import ensemble_diversity_loss

# Torch's losses that take no class indices, by the start of their names.
_BINARY = ("bcewithlogits", "binarycrossentropywithlogits")
_OF_PROBABILITIES = ("bceloss", "binarycrossentropy")
_OF_LOG_PROBABILITIES = ("nllloss", "kldiv")
_OF_ONE_HOT = ("mse", "l1", "smoothl1", "huber", "multilabelsoftmargin", "kldiv")


class Loss(Protocol):
    """Split in three, so that a method can take the loss and the logits from one pass."""

    def outputs(self, model: nn.Module, x: Tensor) -> Tensor:
        """What the loss reads of the model.

        Args:
            model: what is trained.
            x: a batch.
        """
        return model(x)

    def logits(self, outputs: Tensor) -> Tensor:
        """``model(x)``, without another pass.

        Args:
            outputs: what ``outputs`` gave.
        """
        return outputs

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        """The mean over the batch."""


def as_loss(loss: Any, owner: str) -> Loss:
    if isinstance(loss, type) or not callable(loss):
        raise TypeError(f"{owner}: loss must be like nn.CrossEntropyLoss(), not {loss!r}")
    return loss if hasattr(loss, "outputs") else TorchLoss(loss)


class TorchLoss(nn.Module, Loss):
    """Any ``function(logits, labels)``. One of torch's own gets each in the form that it needs."""

    def __init__(self, function: Callable[[Tensor, Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function
        inner = getattr(function, "func", function)  # Of a partial.
        kinds = (inner, *type(inner).__mro__)
        own = (k for k in kinds if str(getattr(k, "__module__", "")).startswith("torch."))
        names = (getattr(kind, "__name__", "") for kind in own)
        self._name = next(filter(None, names), "").replace("_", "").lower()

    def follow(self, x: Tensor) -> None:
        """Moves class weights and the like to the batch's device."""
        self.to(x.device, x.dtype if x.element_size() == 8 else None)

    def forward(self, outputs: Tensor, y: Tensor) -> Tensor:
        if self._name.startswith(_BINARY + _OF_PROBABILITIES + _OF_ONE_HOT):
            outputs = outputs.double() if outputs.element_size() == 8 else outputs.float()
            y = F.one_hot(y, outputs.shape[1]).to(outputs.dtype)
        if self._name.startswith(_BINARY + _OF_PROBABILITIES):
            is_binary, takes_logits = outputs.shape[1] == 2, self._name.startswith(_BINARY)
            outputs = outputs if takes_logits else outputs.softmax(1)
            if is_binary:
                outputs, y = outputs[:, 1] - takes_logits * outputs[:, 0], y[:, 1]
        elif self._name.startswith(_OF_LOG_PROBABILITIES):
            outputs = outputs.log_softmax(1)
        return self.function(outputs, y).mean()


@dataclass(frozen=True)
class CrossEntropy(Loss):
    """The cross-entropy of the model's output.

    Args:
        smoothing: the fraction of the label's weight that the other classes get.
    """

    smoothing: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.smoothing < 1:
            raise ValueError(f"CrossEntropy: smoothing must be in [0, 1), not {self.smoothing}")

    def __call__(self, outputs: Tensor, y: Tensor) -> Tensor:
        classes = outputs.shape[1]
        # Torch spreads its smoothing over the true class too.
        spread = self.smoothing and self.smoothing * classes / (classes - 1)
        if spread >= 1:
            raise ValueError(
                f"CrossEntropy: with {classes} classes, smoothing={self.smoothing} leaves the "
                "label no likelier than the others; use less"
            )
        return F.cross_entropy(outputs, y, label_smoothing=spread)


@dataclass(frozen=True, kw_only=True)
class Diversity:
    """``rk.ensemble_diversity_loss`` on ``model.branches``.

    Args:
        weights: of the exits, from shallow to deep. By default all weigh alike.
        gamma: the weight of the diversity loss's entropy.
        mu: the weight of the diversity loss's log-determinant.
        output_weight: the weight of the averaged output's cross-entropy.
        jitter: keeps the log-determinant finite.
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
        return ensemble_diversity_loss(outputs, y, **vars(self))
