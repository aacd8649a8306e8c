"""The Jacobian-based saliency map attack."""

import math

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.engine import EngineOptions, open_engine
from robustkernels.attacks.minimal import Goal
from robustkernels.attacks.problem import Bounds
from robustkernels.ops.attack_loss import attack_loss
from robustkernels.ops.jsma_step import jsma_step_


@untraced
def jsma(
    model: Model,
    x: Tensor,
    target: Tensor,
    *,
    theta: float = 1.0,
    gamma: float = 0.1,
    keep_failures: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """Moves two unused features a step by `theta`, towards `target` (Papernot et al., 2016).

    At most a share `gamma` of the features move. A sample that misses its target comes back clean
    or, with `keep_failures`, as far as it got, where it may be in a third class.

    On probabilities, the other classes' gradient is minus the target's. So the most salient pair is
    the two largest entries of one gradient, here that of the log-odds, which does not underflow.
    """
    with open_engine(
        "jsma", model, x, target, bounds=bounds, mask=mask, options=options, passes=16
    ) as engine:
        problem = engine.problem
        if theta == 0 or not math.isfinite(theta):
            raise ValueError(f"jsma: theta must be finite and not 0, but is {theta}")
        if not 0 <= gamma <= 1:
            raise ValueError(f"jsma: gamma is a share of the features, from 0 to 1, not {gamma}")
        if not x.numel():
            return problem.result(problem.clean.clone())

        goal = Goal(engine, targeted=True)
        found = problem.clean.clone()
        batch = goal.working_set(x_adv=found.clone())
        pairs = int(gamma * found.shape[1] + 1e-9) // 2

        def failures() -> list[tuple[Tensor, Tensor]]:
            return [(found, batch.x_adv)] if keep_failures else []

        for step in range(pairs + 1):
            if not batch.shrink(now=step == 0):
                break
            ascent = engine.ascent(_log_odds, batch.x_adv, batch.labels, batch.needed)
            batch.finish(ascent.success, (found, batch.x_adv))
            if step == pairs:
                batch.finish(batch.running, *failures())
                break
            moved = jsma_step_(
                batch.x_adv,
                batch.clean,
                ascent.gradient,
                theta=theta,
                bounds=problem.bounds,
                mask=batch.mask,
            )
            batch.finish(~moved, *failures())
        return problem.result(found) if keep_failures else goal.confirmed(found, stretches=(1.0,))


def _log_odds(logits: Tensor, targets: Tensor, needed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    return attack_loss(logits, targets, kind="log_odds", targeted=True, confidence=needed)
