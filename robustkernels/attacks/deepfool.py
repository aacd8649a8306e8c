"""DeepFool."""

from functools import partial

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.engine import EngineOptions, open_engine
from robustkernels.attacks.minimal import Goal
from robustkernels.attacks.problem import Bounds
from robustkernels.ops.deepfool_step import deepfool_step_

# The authors add this share of the input's range to each distance, so that the steps cannot vanish.
_EXTRA = 1e-4
# Clipping can undo nearly all of a step. From this step on, normals leave out what it would undo.
_INWARD_FROM = 20


@untraced
def deepfool(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    norm: str = "l2",
    steps: int = 50,
    overshoot: float = 0.02,
    candidates: int | None = 10,
    shortlist: int | None = 2,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """Steps across the nearest linearised boundary (Moosavi-Dezfooli et al., 2016).

    The first step measures the boundaries with the `candidates` likeliest rivals. Later steps
    measure only the `shortlist` nearest of those, judged by the current logits and the last known
    gradient lengths. None means all. A sample that is not fooled comes back clean.
    """
    with open_engine(
        "deepfool", model, x, y, bounds=bounds, mask=mask, options=options, passes=16
    ) as engine:
        problem = engine.problem
        problem.check_choice("norm", norm, ("l2", "linf"))
        problem.check_counts(0, steps=steps)
        limits = {"candidates": candidates, "shortlist": shortlist}
        problem.check_counts(1, **{name: n for name, n in limits.items() if n is not None})
        problem.check_sizes(overshoot=overshoot)
        if not x.numel():
            return problem.result(problem.clean.clone())

        goal = Goal(engine, targeted=False)
        first = min(candidates or engine.classes, engine.classes - 1)
        survey = partial(_boundaries, goal, first)
        follow = partial(_boundaries, goal, min(shortlist or first, first))
        extra = _EXTRA * (problem.widest if problem.widest < torch.inf else 1)
        found = problem.clean.clone()
        # With equal lengths, the nearest boundaries are those of the likeliest classes.
        lengths = found.new_ones(len(found), engine.classes)
        batch = goal.working_set(x_adv=found.clone(), lengths=lengths)
        for step in range(steps + 1):
            if not batch.shrink(now=step == 0):
                break
            normals, rivals, gaps, success = engine.class_gradients(
                follow if step else survey, batch.x_adv, batch.labels, batch.needed, batch.lengths
            )
            batch.finish(success, (found, batch.x_adv))
            lengths = deepfool_step_(
                batch.x_adv,
                normals,
                gaps,
                norm=norm,
                overshoot=overshoot,
                extra=extra,
                inward=step >= _INWARD_FROM,
                bounds=problem.bounds,
                mask=batch.mask,
            )
            del normals  # The largest tensor, which the next pass need not share memory with.
            if step == 0:
                batch.lengths.zero_()  # A class that was not a candidate is infinitely far.
            batch.lengths.scatter_(1, rivals, lengths)
        return goal.confirmed(found)


def _boundaries(
    goal: Goal, count: int, logits: Tensor, labels: Tensor, needed: Tensor, lengths: Tensor
) -> tuple[Tensor, ...]:
    """For the `count` nearest rivals: the seeds of z_rival - z_label, the rivals, the gaps."""
    own = labels[:, None]
    gaps = logits.gather(1, own) + needed[:, None] - logits
    distances = (
        (gaps / lengths).nan_to_num_(torch.finfo(gaps.dtype).max).scatter_(1, own, torch.inf)
    )
    rivals = distances.topk(count, largest=False).indices
    seeds = logits.new_zeros(len(logits), count, logits.shape[1])
    seeds.scatter_(2, rivals[..., None], 1).scatter_(2, own[..., None].expand(-1, count, 1), -1)
    success = goal.margin(logits, labels, needed)[2]
    # The engine skips the backward passes once no sample has a seed.
    return seeds.mul_(~success[:, None, None]), rivals, gaps.gather(1, rivals), success
