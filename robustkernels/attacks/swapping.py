"""The random search of L1 and L0, after Sparse-RS (Croce et al., 2022). It needs no gradient."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome
from robustkernels.attacks.norms import L0
from robustkernels.engine.passes import Objective


def swapped_from(
    context: AttackContext,
    samples: Tensor,
    start: Tensor,
    objective: Objective,
    queries: Sequence[tuple[int, float]],
    purpose: object,
) -> Outcome:
    """One run from each row of `start`, with `queries` that each have a number and a share.

    A query undoes that share of the best point's changes, and at least one. What that frees of the
    budget then takes random features as far as the bounds allow.
    """
    active = ActiveSamples(context, samples, start.clone())
    active.keep_best(*active.score(objective))
    norm = context.region.norm
    pixels = norm if isinstance(norm, L0) else L0()
    draws = context.noise.each_common([(purpose, n) for n, _ in queries], 2, start.shape[1])
    for (_, share), (order, signs) in zip(queries, draws, strict=True):
        if not active.drop_finished():
            break
        region = active.region
        is_unchanged = 1 - pixels.pixel_sizes(active.best - region.clean).sign_()
        ranks = is_unchanged.add_(order[: is_unchanged.shape[1]])
        is_undone = ranks <= ranks.amin(1, keepdim=True).clamp_min_(share)
        kept = torch.where(is_undone.repeat(1, pixels.channels), region.clean, active.best)
        freed = replace(region, eps=(region.eps - region.distance(kept)).clamp_min_(0))
        # With such heavy tails, a feature with little room is still chosen now and then.
        added = freed.displaced((signs - 0.5).reciprocal_().clamp_(-1e6, 1e6).expand_as(kept))
        active.x_adv = torch.where(added == region.clean, kept, added)
        active.keep_best(*active.score(objective))
    return active.outcome()
