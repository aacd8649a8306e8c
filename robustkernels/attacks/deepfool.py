"""DeepFool."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_counts, check_sizes
from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import open_attack
from robustkernels.attacks.losses import BoundaryMargin
from robustkernels.attacks.norms import DENSE_NORMS, norm_name
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.ops.deepfool_step import deepfool_step_
from robustkernels.reference.attack_loss import FOOLED

# The authors add this share of the input's range to each distance, so that the steps cannot vanish.
_EXTRA = 1e-4
# Clipping can undo nearly all of a step. From this step on, normals leave out what it would undo.
_INWARD_FROM = 20


@dataclass(eq=False)
class _Runs(ActiveSamples):
    lengths: Tensor  # Of each class's normal, when it was last measured.


@public_attack("gradient")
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
    **shared: Unpack[Shared],
) -> Tensor:
    """Steps across the nearest linearised boundary (Moosavi-Dezfooli et al., 2016).

    A sample that is not fooled comes back clean.

    Args:
        norm: "linf" or "l2".
        overshoot: the share by which each step goes past the boundary.
        candidates: how many of the likeliest other classes the first step measures. None is all.
        shortlist: how many of the nearest of those each later step measures. None is all.
    """
    limits = {"candidates": candidates, "shortlist": shortlist}
    check_counts("deepfool", 0, steps=steps)
    check_counts("deepfool", 1, **{name: n for name, n in limits.items() if n is not None})
    check_sizes("deepfool", overshoot=overshoot)
    norm = norm_name("deepfool", norm, DENSE_NORMS)
    with open_attack("deepfool", model, x, y, norm=norm, passes=16, **shared) as context:
        samples, margin = context.remaining(), context.boundary_objective()
        classes, widest = context.clean_logits.shape[1], context.region.widest
        first = min(candidates or classes, classes - 1)
        survey = partial(_boundaries, margin, first)
        follow = partial(_boundaries, margin, min(shortlist or first, first))
        # With equal lengths, the nearest boundaries are those of the likeliest classes.
        start = context.region.clean[samples]
        active = _Runs(context, samples, start, start.new_ones(len(samples), classes))
        for step in range(steps + 1):
            if not active.drop_finished(now=step == 0):
                break
            normals, targets, gaps, value, verdict = active.engine.class_gradients(
                follow if step else survey, active.inputs(), *active.per_row, active.lengths
            )
            active.keep_best(value, verdict, latest=True)
            region = active.region
            lengths = deepfool_step_(
                active.x_adv,
                normals if region.scale is None else normals.mul_(region.scale),
                gaps,
                norm=norm,
                overshoot=overshoot,
                extra=_EXTRA * (widest if widest < torch.inf else 1),
                inward=step >= _INWARD_FROM,
                bounds=region.bounds,
                mask=region.mask,
            )
            del normals  # The largest tensor, which the next pass need not share memory with.
            if step == 0:
                active.lengths.zero_()  # A class that was not a candidate is infinitely far.
            active.lengths.scatter_(1, targets, lengths)
        context.verify(active.outcome(), stretch=True)
        return context.result()


def _boundaries(
    margin: BoundaryMargin,
    count: int,
    logits: Tensor,
    samples: Tensor,
    labels: Tensor,
    lengths: Tensor,
) -> tuple[Tensor, ...]:
    """For the `count` nearest classes: their leads' gradients, the classes and the gaps."""
    own = labels[:, None]
    gaps = logits.gather(1, own) + margin.needed[samples, None] - logits
    distances = (gaps / lengths).nan_to_num_(torch.finfo(gaps.dtype).max)
    targets = distances.scatter_(1, own, torch.inf).topk(count, largest=False).indices
    grad_outputs = logits.new_zeros(len(logits), count, logits.shape[1])
    grad_outputs.scatter_(2, targets[..., None], 1)
    grad_outputs.scatter_(2, own[..., None].expand(-1, count, 1), -1)
    value, _, verdict = margin(logits, samples, labels)
    # The engine skips the backward passes once they are all zero.
    grad_outputs *= (verdict < FOOLED)[:, None, None]
    return grad_outputs, targets, gaps.gather(1, targets), value, verdict
