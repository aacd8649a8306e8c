"""Starting points for restarts, each inside its ball.

A convolution averages pixel noise away, so uniform starts end much alike. The others are coarser.
"""

import math

import torch
from torch import Tensor

from robustkernels.attacks.fab import fab_from
from robustkernels.attacks.square import patterned_start, square_from
from robustkernels.evaluation.gaps import GapTracker

_BLOCKS_PER_SIDE = 7
_KICK_SHARE = 0.36  # Of each side.
_SQUARE_QUERIES = range(0, 6000, 40)
_FAB_STEPS = 30


def _uniform(tracker: GapTracker, samples: Tensor, targets: Tensor, purpose: object) -> Tensor:
    return tracker.context.random_start(samples, purpose)


def _blocks(tracker: GapTracker, samples: Tensor, targets: Tensor, purpose: object) -> Tensor:
    """At the edge of the ball, with one random sign for each block of each channel."""
    context = tracker.context
    channels, *sides = context.region.image_shape
    counts = [min(side, _BLOCKS_PER_SIDE) for side in sides]
    signs = context.noise.draw(samples, purpose, channels * math.prod(counts)).sign_()
    pattern = torch.nn.functional.interpolate(signs.view(-1, channels, *counts), size=sides)
    return context.region[samples].displaced(pattern.flatten(1))


def _kick(tracker: GapTracker, samples: Tensor, targets: Tensor, purpose: object) -> Tensor:
    """The best point with one window pushed across the ball, which keeps most of its gains."""
    context = tracker.context
    channels, *sides = context.region.image_shape
    noise = context.noise.draw(samples, purpose, 2 + channels)
    spans = []
    for side, draw in zip(sides, noise[:, :2].T, strict=True):
        length = max(round(_KICK_SHARE * side), 1)
        first = ((draw + 1) / 2 * (side - length + 1)).floor()
        offsets = torch.arange(side, device=noise.device) - first[:, None]
        spans.append((offsets >= 0) & (offsets < length))
    window = spans[0][:, None, :, None] & spans[1][:, None, None, :]
    push = (window * noise[:, 2:, None, None].sign()).flatten(1)
    region = context.region[samples]
    size = region.eps * (2 if region.norm.name == "linf" else 1)
    return region.step_(tracker.best_points[samples], push, size)


def _square(tracker: GapTracker, samples: Tensor, targets: Tensor, purpose: object) -> Tensor:
    context = tracker.context
    start = patterned_start(context, samples, purpose)
    return square_from(
        context, samples, start, context.objective(), _SQUARE_QUERIES, purpose
    ).points


def _fab(tracker: GapTracker, samples: Tensor, targets: Tensor, purpose: object) -> Tensor:
    """FAB's nearest example, projected into the ball."""
    region = tracker.context.region[samples]
    points = fab_from(tracker.context, samples, region.clean, _FAB_STEPS, targets).points
    return region.step_(points, region.clean, 0.0)


# Each with the first step to take from it, in radii. A shorter one keeps more of the start.
STARTS = {
    "uniform": (_uniform, 2.0),
    "blocks": (_blocks, 2.0),
    "kick": (_kick, 1.0),
    "nudge": (_kick, 0.25),
    "square": (_square, 0.5),
    "fab": (_fab, 0.5),
}
