"""The attacks of PGD-AT, TRADES and Fast-AT: projected gradient steps."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeVar

from torch import Tensor, nn

from robustkernels.attacks import EngineOptions, pgd
from robustkernels.training.adversaries.adversary import Adversary, check_counts, check_sizes

Self = TypeVar("Self", bound="PGD")


@dataclass(frozen=True)
class PGD(Adversary):
    """``rk.attacks.pgd``, with the model in eval mode.

    Args:
        step_size: eps / 4 unless given, or with fewer than 5 steps 1.25 eps shared among them.
            A smaller radius than the largest takes a step smaller in proportion.
        loss: "ce", "margin" or "dlr"; or "kl", which starts beside the clean image.
    """

    _: KW_ONLY
    steps: int = 10
    step_size: float | None = None
    norm: str = "linf"
    loss: str = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(self, steps=self.steps)
        check_sizes(self, step_size=self.step_size)

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        radii = self._radii(x)
        return pgd(
            model,
            x,
            y,
            eps=radii,
            steps=self.steps,
            step_size=radii * self._step_share,
            norm=self.norm,
            random_start=self.loss != "kl",
            loss=self.loss,
            bounds=self.bounds,
            options=self.options,
        )

    def scaled(self: Self, share: float) -> Self:
        step_size = self.step_size and share * self.step_size
        return replace(super().scaled(share), step_size=step_size)

    @property
    def _step_share(self) -> float:
        if self.step_size is None or not self.largest_eps:
            return max(0.25, 1.25 / self.steps)
        return self.step_size / self.largest_eps


@dataclass(frozen=True)
class FastStep(PGD):
    """Fast-AT's attack: a uniform start, then one step of 1.25 eps, with the model in train mode.

    BatchNorm uses the batch's statistics. Its running ones are left as they were.
    """

    _: KW_ONLY
    steps: int = 1
    options: EngineOptions = field(default=EngineOptions(eval_mode=False), repr=False)
