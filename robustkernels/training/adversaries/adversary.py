"""What the training attacks share."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from robustkernels._utils.checks import check_sizes
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks import AttackContext, EngineOptions, ThreatModel, open_attack
from robustkernels.attacks.threat import PER_FEATURE, Bounds, Numbers
from robustkernels.engine.classifier import Classifier

Attack = Callable[[nn.Module, Tensor, Tensor], Tensor]
Radius = float | tuple[float, float]

DEFAULT_EPS = 8 / 255

Self = TypeVar("Self", bound="Adversary")


@dataclass(frozen=True)
class Adversary(ABC):
    """A training attack: ``adversary(model, x, y)`` gives the perturbed batch.

    Args:
        eps: the radius, in the units of the images. With a pair, each image draws its own radius
            uniformly between the two.
        bounds: the lower and the upper side, as in ``rk.attacks``.
        mask: broadcasts to one sample. Features where it is 0 do not change.
        scale: broadcasts to one sample. Perturbations are measured after division by it.
        levels: examples take only so many values between the bounds: 256 for 8-bit images.
        options: how the engine runs the model.
    """

    eps: Radius
    _: KW_ONLY
    bounds: Bounds = (0, 1)
    mask: Tensor | None = field(default=None, repr=False)
    scale: Numbers | None = field(default=None, repr=False)
    levels: int | None = field(default=None, repr=False)
    options: EngineOptions = field(default=EngineOptions(), repr=False)

    def __post_init__(self) -> None:
        least, most = self.eps_range
        check_sizes(type(self).__name__, eps=least)
        check_sizes(type(self).__name__, eps=most)
        if least > most:
            raise ValueError(f"{type(self).__name__}: eps must be (least, most), not {self.eps}")

    @untraced
    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        threat, (least, most) = self.threat, self.eps_range
        if least != most:
            radii = x.new_empty(len(x), *[1] * (x.dim() - 1), dtype=torch.float32)
            threat["eps"] = radii.uniform_(least, most)
        with opened(self, model, x, y, threat, self.options) as context:
            return context.result(self.perturb(context))

    @abstractmethod
    def perturb(self, context: AttackContext) -> Tensor:
        """The attacked points [B, D]. A new training attack defines this.

        Args:
            context: the batch, with each sample's radius drawn.
        """

    @property
    def passes(self) -> int:
        """About how many passes of the model a sample takes."""
        return getattr(self, "steps", 1)

    @property
    def threat(self) -> dict[str, Any]:
        """The keywords that give any of ``rk.attacks`` this attack's largest ball."""
        parts = {part.name: getattr(self, part.name, part.default) for part in fields(ThreatModel)}
        return {"eps": self.largest_eps, **parts}

    @property
    def largest_eps(self) -> float:
        return self.eps_range[1]

    def scaled(self: Self, share: float) -> Self:
        """The same attack in a ball of this share of the radius.

        Args:
            share: from 0 to 1.
        """
        least, most = self.eps_range
        return replace(self, eps=share * most if least == most else (share * least, share * most))

    @property
    def eps_range(self) -> tuple[float, float]:
        """The least and the most that an image's radius may be."""
        is_pair = isinstance(self.eps, tuple | list) and len(self.eps) == 2
        if not is_pair and torch.as_tensor(self.eps).numel() != 1:
            raise ValueError(f"{type(self).__name__}: eps is a number or a pair. {PER_FEATURE}")
        least, most = self.eps if isinstance(self.eps, tuple | list) else (self.eps, self.eps)
        return least, most


def opened(
    adversary: Adversary,
    model: nn.Module | Classifier,
    x: Tensor,
    y: Tensor,
    threat: dict[str, Any],
    options: EngineOptions,
    checked: bool = True,
) -> AbstractContextManager[AttackContext]:
    name, passes = type(adversary).__name__, adversary.passes
    if adversary.levels:  # Augmentation may have left the grid, by more than a ramp's first radius.
        grid = ThreatModel(**{part: threat[part] for part in ("bounds", "mask", "levels")})
        whole = grid.around(x, None, name, checked=checked)
        x = whole.rounded(whole.inputs).view(x.shape)
    return open_attack(name, model, x, y, passes=passes, options=options, checked=checked, **threat)
