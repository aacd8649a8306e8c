"""The attacks of PGD-AT, TRADES and Fast-AT: projected gradient steps."""

from dataclasses import KW_ONLY, dataclass, field, replace
from typing import TypeVar

from torch import Tensor

from robustkernels._utils.checks import check_counts, check_sizes
from robustkernels.attacks import AttackContext, EngineOptions
from robustkernels.attacks.norms import NORMS, norm_name
from robustkernels.attacks.pgd import run_pgd
from robustkernels.training.adversaries.adversary import Adversary

Self = TypeVar("Self", bound="PGD")


@dataclass(frozen=True)
class PGD(Adversary):
    """``rk.attacks.pgd``, with the model in eval mode.

    Args:
        steps: of the attack.
        step_size: eps / 4 unless given, or with fewer than 5 steps 1.25 eps shared among them.
            A smaller radius than the largest takes a step smaller in proportion.
        norm: "linf", "l2", "l1", "l0" or "l0-pixels", in either case.
        loss: "ce", "margin" or "dlr"; or "kl", which starts beside the clean image.
    """

    _: KW_ONLY
    steps: int = 10
    step_size: float | None = None
    norm: str = "linf"
    loss: str = "ce"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_counts(type(self).__name__, 1, steps=self.steps)
        check_sizes(type(self).__name__, step_size=self.step_size)
        object.__setattr__(self, "norm", norm_name(type(self).__name__, self.norm))

    def perturb(self, context: AttackContext) -> Tensor:
        size, is_random = context.region.eps * self._step_share, self.loss != "kl"
        return run_pgd(
            context, context.samples, self.steps, size, loss=self.loss, random_start=is_random
        ).points

    def scaled(self: Self, share: float) -> Self:
        step_size = self.step_size and share * self.step_size
        scaled = replace(super().scaled(share), step_size=step_size)
        allows_none = NORMS[self.norm].counts and scaled.largest_eps < 1
        return replace(scaled, eps=0.0) if allows_none else scaled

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
