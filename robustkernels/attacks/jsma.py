"""The Jacobian-based saliency map attack."""

import math
from dataclasses import replace

from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import open_attack
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.ops.jsma_step import jsma_step_


@public_attack("gradient")
def jsma(
    model: Model,
    x: Tensor,
    target: Tensor,
    *,
    theta: float = 1.0,
    gamma: float = 0.1,
    keep_failures: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """Moves two unused features a step towards a target class (Papernot et al., 2016).

    On probabilities, the other classes' gradient is minus the target's. So the most salient pair is
    the two largest entries of one gradient, here that of the log-odds, which does not underflow.

    Args:
        target: the class for each sample to reach.
        theta: how far a feature moves.
        gamma: the largest share of the features that may move.
        keep_failures: returns a sample that misses its target as far as it got, and not clean.
    """
    if theta == 0 or not math.isfinite(theta):
        raise ValueError(f"jsma: theta must be finite and not 0, but is {theta}")
    if not 0 <= gamma <= 1:
        raise ValueError(f"jsma: gamma is a share of the features, from 0 to 1, not {gamma}")
    with open_attack(
        "jsma", model, x, target, norm="linf", targeted=True, passes=16, **shared
    ) as context:
        samples, attempts = context.remaining(), context.region.clean.clone()
        log_odds = context.objective("ce")
        active = ActiveSamples(context, samples, attempts[samples])
        active.region = replace(active.region, rounds_search=True)
        pairs = int(gamma * attempts.shape[1] + 1e-9) // 2
        for step in range(pairs + 1):
            if not active.drop_finished(now=step == 0):
                break
            value, gradient, verdict = active.ascent(log_odds)
            active.keep_best(value, verdict, latest=True)
            region = active.region
            limits = dict(theta=theta, bounds=region.bounds, mask=region.mask)
            active.finish(~jsma_step_(active.x_adv, region.clean, gradient, **limits))  # type: ignore[arg-type]
        context.verify(outcome := active.outcome())
        attempts[samples] = outcome.points
        return context.result(attempts if keep_failures else None)
