"""Sigma-zero, which seeks the fewest features to change."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_counts
from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome, open_attack
from robustkernels.attacks.fmn import cosine, fmn_from, keep_nearest
from robustkernels.attacks.norms import L0, norm_name
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.reference.attack_loss import FOOLED

# Changes, rates and thresholds are all shares of a feature's range.
_SIGMA = 1e-3
_RATES = (1.0, 0.3)
_FIRST_THRESHOLD, _THRESHOLD_RATE = 0.4, 0.03
_MEAN_DECAY, _SQUARE_DECAY = 0.85, 0.999
_FINISHING_SHARE = 0.4


@public_attack("gradient")
def sigma_zero(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    norm: str = "l0",
    steps: int = 500,
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """Adam on the margin and a smooth count of the changes, less small ones (Cina et al., 2024).

    The last 40% of the steps are FMN's, from the sparsest example so far. A sample that is not
    fooled comes back clean.

    Args:
        norm: "l0" counts features, and "l0-pixels" whole pixels.
    """
    check_counts("sigma_zero", 0, steps=steps)
    norm = norm_name("sigma_zero", norm, ("l0", "l0-pixels"))
    with open_attack(
        "sigma_zero", model, x, y, norm=norm, targeted=targeted, passes=steps, **shared
    ) as context:
        context.verify(sigma_zero_from(context, context.remaining(), steps), stretch=True)
        return context.result()


@dataclass(eq=False)
class _Runs(ActiveSamples):
    mean: Tensor
    square: Tensor
    threshold: Tensor


def sigma_zero_from(
    context: AttackContext,
    samples: Tensor,
    steps: int,
    target_classes: Tensor | None = None,
    start: Tensor | None = None,
) -> Outcome:
    """As `fmn_from`, for a context whose norm counts."""
    margin, norm, spans = context.objective("margin"), context.region.norm, context.region.spans
    assert isinstance(norm, L0)
    x_adv = context.region.clean[samples] if start is None else start.clone()
    moments = torch.zeros_like(x_adv), torch.zeros_like(x_adv)
    threshold = x_adv.new_full((len(samples), 1, 1), _FIRST_THRESHOLD)
    active = _Runs(context, samples, x_adv, *moments, threshold, target_classes=target_classes)
    region = active.region = replace(active.region, rounds_search=False)
    finishing, tiny = int(_FINISHING_SHARE * steps), torch.finfo(x_adv.dtype).tiny
    by_pixel, inverse_spans = (norm.channels, x_adv.shape[1] // norm.channels), 1 / (spans + tiny)
    units = ((active.x_adv - region.clean) * inverse_spans).unflatten(1, by_pixel)
    sizes = norm.pixel_sizes(units.flatten(1))[:, None]
    for step in range(steps - finishing if len(samples) else 0):
        _, gradient, verdict = active.ascent(margin)
        keep_nearest(active, verdict)
        # The count's slope matters only where the margin's hinge is flat, and either is normalised.
        is_fooled = (verdict >= FOOLED)[:, None]
        shrinking = units.div_(sizes.square_().add_(_SIGMA).square_().neg_()).flatten(1)
        slope = torch.where(is_fooled, shrinking, gradient.mul_(spans))
        slope = slope if region.mask is None else slope.mul_(region.mask)
        slope.div_(slope.abs().amax(1, keepdim=True).clamp_min_(tiny))

        active.mean.lerp_(slope, 1 - _MEAN_DECAY)
        active.square.lerp_(slope.square_(), 1 - _SQUARE_DECAY)
        rate = cosine(*_RATES, step / (steps - finishing))
        correction = (1 - _SQUARE_DECAY ** (step + 1)) ** 0.5 / (1 - _MEAN_DECAY ** (step + 1))
        move = active.mean / active.square.sqrt().add_(1e-9)
        moved = region.clip(active.x_adv.addcmul_(move, spans, value=rate * correction))

        active.threshold += (2 * is_fooled[..., None] - 1) * (_THRESHOLD_RATE * rate)
        units = (moved - region.clean).mul_(inverse_spans).unflatten(1, by_pixel)
        sizes = norm.pixel_sizes(units.flatten(1))[:, None]
        is_kept = (sizes >= active.threshold.clamp_(0, 1)).to(units.dtype)
        units *= is_kept
        active.x_adv = region.clean.lerp(moved, is_kept.expand_as(units).flatten(1))
    return fmn_from(context, samples, finishing, target_classes, active.outcome().points)
