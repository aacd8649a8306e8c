"""Projected gradient descent, whose loop FGSM, BIM and MIM share."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_counts
from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome, merge_best, open_attack
from robustkernels.attacks.losses import AttackLoss
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.threat import Numbers
from robustkernels.engine.classifier import random_states
from robustkernels.engine.passes import Objective
from robustkernels.reference.attack_loss import FOOLED

# The KL divergence is flat at the clean input, so it starts from this share of the ball.
_KL_START = 1 / 32


@public_attack("gradient")
def pgd(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Numbers,
    steps: int = 10,
    step_size: Numbers | None = None,
    norm: str = "linf",
    restarts: int = 1,
    random_start: bool = True,
    stop_on_success: bool = False,
    loss: AttackLoss = "ce",
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """Projected steps from a uniformly random point of the ball (Madry et al., 2018).

    Args:
        restarts: runs, of which a sample keeps the first that succeeds, or else the highest loss.
        random_start: False starts at the clean input.
        stop_on_success: ends a sample at its first adversarial iterate, or when iterates repeat.
    """
    check_counts("pgd", 1, restarts=restarts)
    with open_attack(
        "pgd", model, x, y, eps=eps, norm=norm, targeted=targeted, passes=steps, **shared
    ) as context:
        size = context.per_sample("step_size", step_size)
        settings: Any = dict(
            loss=loss, random_start=random_start, stop=stop_on_success, judged=restarts > 1
        )
        best = run_pgd(context, context.samples, steps, size, **settings)
        for restart in range(1, restarts):
            if not len(samples := (best.verdict < FOOLED).nonzero()[:, 0]):
                break
            merge_best(best, run_pgd(context, samples, steps, size, restart=restart, **settings))
        return context.result(best.points)


@dataclass(eq=False)
class _Runs(ActiveSamples):
    step_size: Tensor
    momentum: Tensor | None
    # The iterates of two and four steps ago, each with its value.
    recent: Tensor | None = None
    recent_value: Tensor | None = None
    older: Tensor | None = None
    older_value: Tensor | None = None


def run_pgd(
    context: AttackContext,
    samples: Tensor,
    steps: int = 10,
    step_size: Tensor | None = None,
    *,
    loss: AttackLoss = "ce",
    random_start: bool = False,
    decay: float | None = None,
    stop: bool = False,
    judged: bool = False,
    restart: int = 0,
) -> Outcome:
    """One run for each sample, to its last iterate or, with `stop`, its first adversarial one.

    The outcome has a value and a verdict only if it is `judged` or may `stop`, which costs a pass.
    """
    check_counts(context.name, 0, steps=steps)
    objective = context.objective(loss)
    if step_size is None:  # Enough to cross the ball, with some to spare.
        step_size = context.region.eps * max(0.25, 2.5 / max(steps, 1))
    if random_start or loss == "kl":
        start = context.random_start(samples, ("pgd", restart), 1 if random_start else _KL_START)
    else:
        start = context.region.clean.index_select(0, samples)
    momentum = None if decay is None else torch.zeros_like(start)
    active = _Runs(context, samples, start, step_size[samples], momentum)
    if not len(samples):
        return active.outcome()
    # A repeat proves a cycle only if a step depends on nothing but the iterate.
    seeks_cycles = stop and decay is None and _is_deterministic(active, objective)
    for step in range(steps):
        value, gradient, verdict = active.ascent(objective)
        if stop:
            active.keep_best(value, verdict, latest=True)
        if seeks_cycles and step % 2 == 0:
            active.older, active.older_value = active.recent, active.recent_value
            active.recent, active.recent_value = active.x_adv.clone(), value
        active.region.step_(active.x_adv, gradient, active.step_size, active.momentum, decay or 0.0)
        if seeks_cycles and step % 2 == 1:
            _finish_cycles(active)
        if stop and not active.drop_finished():
            return active.outcome()
    if stop or judged:
        active.keep_best(*active.score(objective), latest=True)
    else:
        active.best = active.x_adv
    return active.outcome()


def _is_deterministic(active: ActiveSamples, objective: Objective) -> bool:
    """Whether two passes agree exactly, and draw no random numbers."""
    engine, few = active.engine, [each[:2] for each in (active.inputs(), *active.per_row)]
    before = random_states(active.x_adv.device)
    if engine.classifier.is_training:
        return False
    first, second = engine.ascent(objective, *few), engine.ascent(objective, *few)
    is_same = all(map(torch.equal, first, second)) and before == random_states(active.x_adv.device)
    return is_same and not engine.needs_whole_batch()


def _finish_cycles(active: _Runs) -> None:
    """Ends samples that are back where they were two or four steps ago: the usual periods."""
    for earlier, value in (active.recent, active.recent_value), (active.older, active.older_value):
        if earlier is not None and value is not None:
            # On a CPU this is several times faster than `==` and `all`.
            is_back = (active.x_adv - earlier).abs_().amax(1) == 0
            others, active.running = active.running & ~is_back, active.running & is_back
            active.keep_best(value, torch.zeros_like(active.best_verdict), latest=True)
            active.running = others
