"""C&W and EAD: each minimises a distance plus c times the margin's hinge, and searches for c."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.engine import EngineOptions, open_engine
from robustkernels.attacks.penalty_search import Optimiser, search
from robustkernels.attacks.problem import Bounds, Budget
from robustkernels.attacks.working_set import WorkingSet
from robustkernels.ops.penalty_step import carlini_wagner_step_, ead_step_


@untraced
def carlini_wagner(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    steps: int = 1000,
    search_steps: int = 9,
    c: Budget | None = None,
    lr: float = 0.01,
    confidence: float = 0.0,
    abort_early: bool = True,
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """The smallest L2 perturbation that Adam finds in tanh space (Carlini and Wagner, 2017).

    Each of up to `search_steps` rounds takes up to `steps` steps. `c` is where the search starts,
    by default an estimate for each sample; with one round it is used as given. `abort_early` ends a
    sample's round, and its search, when they stop gaining. A sample not fooled comes back clean.
    """
    with open_engine(
        "carlini_wagner", model, x, y, bounds=bounds, mask=mask, options=options, passes=steps
    ) as engine:
        optimiser = _TanhAdam(engine.problem, steps, lr)
        return search(engine, optimiser, search_steps, c, confidence, abort_early, targeted)


@untraced
def ead(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    steps: int = 1000,
    search_steps: int = 9,
    c: Budget | None = None,
    lr: float = 0.01,
    beta: float = 0.01,
    rule: str = "elastic_net",
    confidence: float = 0.0,
    abort_early: bool = True,
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """A sparse perturbation, by FISTA on L2^2 + beta L1 (Chen et al., 2018).

    It keeps the success that is smallest by `rule`, "elastic_net" or "l1". The other keywords are
    those of `carlini_wagner`.
    """
    with open_engine(
        "ead", model, x, y, bounds=bounds, mask=mask, options=options, passes=steps
    ) as engine:
        engine.problem.check_sizes(beta=beta)
        engine.problem.check_choice("rule", rule, ("elastic_net", "l1"))
        optimiser = _Fista(engine.problem, steps, lr, beta, rule)
        return search(engine, optimiser, search_steps, c, confidence, abort_early, targeted)


@dataclass
class _TanhAdam(Optimiser):
    overshoots = True

    def start(self, batch: WorkingSet) -> None:
        lower, upper = self.problem.bounds
        # The atanh of a point just inside the bounds, where tanh still has a slope.
        inset = 5e-7 * (upper - lower)
        odds = (batch.clean - lower + inset) / (upper - batch.clean + inset)
        is_box = torch.as_tensor(inset).isfinite()
        batch.latent = torch.where(is_box, odds.log_().nan_to_num_(0) / 2, batch.clean)
        batch.mean, batch.square = torch.zeros_like(odds), torch.zeros_like(odds)

    def step(self, batch: WorkingSet, gradient: Tensor, success: Tensor, step: int) -> Tensor:
        batch.best_size, distance = carlini_wagner_step_(
            batch.x_adv,
            batch.clean,
            gradient,
            batch.latent,
            batch.mean,
            batch.square,
            batch.best,
            batch.best_size,
            success,
            c=batch.c,
            lr=self.lr,
            step=step,
            bounds=self.problem.bounds,
            mask=batch.mask,
        )
        return distance


@dataclass
class _Fista(Optimiser):
    """Success is judged at the look-ahead point, whose logits come with the gradient anyway."""

    beta: float
    rule: str

    @property
    def threshold(self) -> float:
        return self.beta / self.lr

    def start(self, batch: WorkingSet) -> None:
        batch.shrunk = batch.clean.clone()

    def step(self, batch: WorkingSet, gradient: Tensor, success: Tensor, step: int) -> Tensor:
        batch.best_size, distance = ead_step_(
            batch.x_adv,
            batch.clean,
            gradient,
            batch.shrunk,
            batch.best,
            batch.best_size,
            success,
            c=batch.c,
            lr=self.lr * math.sqrt(1 - step / self.steps),
            beta=self.beta,
            momentum=step / (step + 3),
            rule=self.rule,
            bounds=self.problem.bounds,
            mask=batch.mask,
        )
        return distance
