"""Starting points for restarts, each inside its ball.

A convolution averages pixel noise away, so uniform starts end much alike. The others are coarser.
"""

import math
from functools import partial

import torch
from torch import Tensor

from robustkernels.attacks.apgd import against_rival
from robustkernels.attacks.fab import approach
from robustkernels.attacks.square import patterned_start, wander
from robustkernels.evaluation.prospects import Prospects

_BLOCKS_PER_SIDE = 7
_KICK_SHARE = 0.36  # Of each side.
_SQUARE_QUERIES = range(0, 6000, 40)
_FAB_STEPS = 30


def _uniform(prospects: Prospects, samples: Tensor, rivals: Tensor, purpose: object) -> Tensor:
    return prospects.search.random_start(samples, purpose)


def _blocks(prospects: Prospects, samples: Tensor, rivals: Tensor, purpose: object) -> Tensor:
    """At the edge of the ball, with one random sign for each block of each channel."""
    search = prospects.search
    channels, *sides = search.image_shape
    counts = [min(side, _BLOCKS_PER_SIDE) for side in sides]
    signs = search.noise(samples, purpose, channels * math.prod(counts)).sign_()
    pattern = torch.nn.functional.interpolate(signs.view(-1, channels, *counts), size=sides)
    return search.displaced(samples, pattern.flatten(1))


def _kick(prospects: Prospects, samples: Tensor, rivals: Tensor, purpose: object) -> Tensor:
    """The best point with one window pushed across the ball, which keeps most of its gains."""
    search = prospects.search
    channels, *sides = search.image_shape
    noise = search.noise(samples, purpose, 2 + channels)
    spans = []
    for side, draw in zip(sides, noise[:, :2].T, strict=True):
        length = max(round(_KICK_SHARE * side), 1)
        first = ((draw + 1) / 2 * (side - length + 1)).floor()
        offsets = torch.arange(side, device=noise.device) - first[:, None]
        spans.append((offsets >= 0) & (offsets < length))
    window = spans[0][:, None, :, None] & spans[1][:, None, None, :]
    push = (window * noise[:, 2:, None, None].sign()).flatten(1)
    batch = search.working_set(samples)
    return search.step(
        batch, prospects.best_points[samples], push, batch.eps * (2 if search.norm == "linf" else 1)
    )


def _square(prospects: Prospects, samples: Tensor, rivals: Tensor, purpose: object) -> Tensor:
    search = prospects.search
    start = patterned_start(search, samples, purpose)
    return wander(search, samples, start, search.loss, _SQUARE_QUERIES, purpose).points


def _fab(prospects: Prospects, samples: Tensor, rivals: Tensor, purpose: object) -> Tensor:
    """FAB's nearest example, projected into the ball."""
    search, margin = prospects.search, partial(against_rival, prospects.search.loss)
    batch = search.working_set(samples)
    points = approach(search, samples, batch.clean, margin, [rivals], _FAB_STEPS).points
    return search.step(batch, points, batch.clean, 0.0)


# Each with the first step to take from it, in radii. A shorter one keeps more of the start.
STARTS = {
    "uniform": (_uniform, 2.0),
    "blocks": (_blocks, 2.0),
    "kick": (_kick, 1.0),
    "nudge": (_kick, 0.25),
    "square": (_square, 0.5),
    "fab": (_fab, 0.5),
}
