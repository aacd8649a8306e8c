"""What the training attacks share."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeVar

from torch import Tensor, nn

from robustkernels.attacks.engine import Engine, EngineOptions, open_engine
from robustkernels.attacks.problem import Bounds

Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]
Radius = float | tuple[float, float]

DEFAULT_EPS = 8 / 255

Self = TypeVar("Self", bound="Adversary")


def check_sizes(owner: object, **sizes: float | None) -> None:
    for name, size in sizes.items():
        if size is not None and not 0 <= size < math.inf:
            raise ValueError(
                f"{type(owner).__name__}: {name} must be finite and not negative, not {size}"
            )


def check_counts(owner: object, **counts: int) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or count < 1:
            raise ValueError(f"{type(owner).__name__}: {name} must be an integer >= 1, not {count}")


@dataclass(frozen=True)
class Adversary(ABC):
    """A training attack: ``adversary(model, x, y)`` gives the perturbed batch.

    Args:
        eps: the radius, in the units of the images. With a pair, each image draws its own radius
            uniformly between the two.
        options: how the engine runs the model.
    """

    eps: Radius
    _: KW_ONLY
    bounds: Bounds = (0, 1)
    options: EngineOptions = field(default=EngineOptions(), repr=False)

    def __post_init__(self) -> None:
        least, most = self._range
        check_sizes(self, eps=least)
        check_sizes(self, eps=most)
        if least > most:
            raise ValueError(f"{type(self).__name__}: eps must be (least, most), not {self.eps}")

    @abstractmethod
    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor: ...

    @property
    def largest_eps(self) -> float:
        return self._range[1]

    def scaled(self: Self, share: float) -> Self:
        """The same attack in a ball of this share of the radius."""
        least, most = self._range
        return replace(self, eps=share * most if least == most else (share * least, share * most))

    @property
    def _range(self) -> tuple[float, float]:
        least, most = self.eps if isinstance(self.eps, tuple | list) else (self.eps, self.eps)
        return least, most

    def _radii(self, x: Tensor) -> float | Tensor:
        least, most = self._range
        return most if least == most else x.new_empty(len(x)).float().uniform_(least, most)

    def _engine(
        self, model: nn.Module, x: Tensor, y: Tensor, passes: int
    ) -> AbstractContextManager[Engine]:
        name, bounds, options = type(self).__name__, self.bounds, self.options
        return open_engine(
            name, model, x, y, bounds=bounds, mask=None, options=options, passes=passes
        )
