"""Square: a random search that needs only the model's scores."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from typing_extensions import Unpack

from robustkernels._utils.checks import check_counts
from robustkernels._utils.modules import Model
from robustkernels.attacks.active import ActiveSamples
from robustkernels.attacks.context import AttackContext, Outcome, open_attack
from robustkernels.attacks.losses import AttackLoss
from robustkernels.attacks.public import Shared, public_attack
from robustkernels.attacks.swapping import swapped_from
from robustkernels.attacks.threat import Numbers
from robustkernels.engine.passes import Objective
from robustkernels.ops.square_step import square_step_

# A window covers this share of the image at first, and half as much after each of these queries.
_FIRST_SHARE = 0.8
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_FIRST_SWAPPED_SHARE = 0.4  # In L1 and L0, this over the number of halvings so far, plus one.
_L2_TILES = 5  # Along the shorter side of the first perturbation.
_PROPOSED_FEATURES = 1 << 18  # About how many to draw up at once, for several queries.


@public_attack("black-box")
def square(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Numbers,
    norm: str = "linf",
    queries: int = 5000,
    loss: AttackLoss | None = None,
    targeted: bool = False,
    **shared: Unpack[Shared],
) -> Tensor:
    """The Square attack (Andriushchenko et al., 2020). It takes no gradient of the model.

    Inputs [B, D] and [B, C, D] count as images one pixel high. A sample that is not fooled comes
    back at its highest loss. In L1 and L0 a query swaps a few changed features for random others,
    as in Sparse-RS (Croce et al., 2022).

    Args:
        queries: the most candidates to try for each sample.
        loss: "margin", "ce", "dlr" or a function; by default the margin, or "ce" if ``targeted``.
    """
    check_counts("square", 0, queries=queries)
    if loss == "kl":
        raise ValueError('square: loss must be "margin", "ce", "dlr" or a function, not "kl"')
    with open_attack(
        "square", model, x, y, eps=eps, norm=norm, targeted=targeted, passes=queries, **shared
    ) as context:
        return context.result(
            run_square(context, queries, loss or ("ce" if targeted else "margin"))
        )


def run_square(context: AttackContext, queries: int = 5000, loss: AttackLoss = "margin") -> Tensor:
    """Attacks the remaining samples, and returns every sample's point of highest loss."""
    objective, attempts = context.objective(loss), context.region.clean.clone()
    if len(samples := context.remaining()):
        start = patterned_start(context, samples, "square")
        outcome = square_from(context, samples, start, objective, range(queries), "square")
        context.verify(outcome)
        attempts[samples] = outcome.points
    return attempts


def patterned_start(context: AttackContext, samples: Tensor, purpose: object) -> Tensor:
    """Vertical stripes for Linf, a grid of bumps for L2, and random features for L1 and L0."""
    region = context.region[samples]
    if region.norm.is_sparse:
        return region.displaced(context.noise.draw(samples, purpose, region.clean.shape[1]))
    channels, height, width = region.image_shape
    if region.norm.name == "linf":
        signs = context.noise.draw(samples, purpose, channels * width).sign_()
        pattern = signs.view(-1, channels, 1, width).expand(-1, -1, height, -1)
        return region.displaced(pattern.flatten(1))
    side = max((min(height, width) if height > 1 else width) // _L2_TILES, 1)
    tall = min(side, height)
    rows, columns = height // tall, width // side
    noise = context.noise.draw(samples, purpose, (channels + 1) * rows * columns)
    noise = noise.view(-1, channels + 1, rows, 1, columns, 1)
    upright, lying = _dipoles(tall, side).to(noise)[:, :, None]
    tiles = torch.where(noise[:, :1] > 0, upright, lying) * noise[:, 1:].sign()
    pattern = noise.new_zeros(len(samples), channels, height, width)
    top, left = (height - rows * tall) // 2, (width - columns * side) // 2
    grid = tiles.flatten(4).flatten(2, 3)
    pattern[..., top : top + rows * tall, left : left + columns * side] = grid
    return region.displaced(pattern.flatten(1))


@dataclass(eq=False)
class _Runs(ActiveSamples):
    never: Tensor  # The step need not keep a candidate, as `keep_best` has.


def square_from(
    context: AttackContext,
    samples: Tensor,
    start: Tensor,
    objective: Objective,
    queries: Sequence[int],
    purpose: object,
) -> Outcome:
    """One run from each row of `start`. `queries` are places in the schedule of window sizes.

    Linf sets a window of each channel to one end of its range. L2 moves the budget of a second
    window, the donor, and whatever clipping has freed, into a bump in the first.
    """
    if context.region.norm.is_sparse:
        shares = (_FIRST_SWAPPED_SHARE / (1 + bisect.bisect_left(_HALVINGS, n)) for n in queries)
        swaps = list(zip(queries, shares, strict=True))
        return swapped_from(context, samples, start, objective, swaps, purpose)
    active = _Runs(context, samples, start.clone(), torch.zeros_like(samples, dtype=torch.bool))
    active.keep_best(*active.score(objective))
    channels = context.region.image_shape[0]
    for pattern, donor in _proposals(context, queries, purpose):
        if not active.drop_finished():
            break
        region = active.region
        tensors = active.x_adv, region.clean, active.best, active.never, region.eps, pattern
        l2: Any = {} if donor is None else dict(donor=donor, channels=channels)
        is_new = square_step_(*tensors, bounds=region.bounds, mask=region.mask, **l2)
        if donor is not None:
            region.step_(active.x_adv, region.clean, 0.0)  # Rounding may have left the ball.
        active.keep_best(*_score_new(active, objective, is_new))
    return active.outcome()


def _score_new(
    active: ActiveSamples, objective: Objective, is_new: Tensor
) -> tuple[Tensor, Tensor]:
    """A window may be set already. Listing the others pays only where the host need not wait."""
    if active.engine.poll_interval > 1 or len(new := is_new.nonzero()[:, 0]) == len(is_new):
        return active.score(objective)
    value, verdict = active.best_value.clone(), active.best_verdict.clone()
    if len(new):
        rows = (each.index_select(0, new) for each in (active.inputs(), *active.per_row))
        value[new], verdict[new] = active.engine.score(objective, *rows)
    return value, verdict


def _proposals(
    context: AttackContext, queries: Sequence[int], purpose: object
) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each query's pattern and, for L2, its donor: one row each, which all the samples share."""
    region = context.region
    channels, height, width = region.image_shape
    is_l2, like = region.norm.name == "l2", region.clean

    def side_of(query: int) -> int:
        area = height * width * _FIRST_SHARE / 2 ** bisect.bisect_left(_HALVINGS, query)
        side = round(math.sqrt(area) if height > 1 else area)
        return max(side, 3) | 1 if is_l2 else max(side, 1)

    draws, done = context.noise.common(purpose, len(queries), 5 + channels), 0
    for side, alike in itertools.groupby(queries, side_of):
        count, size = len(list(alike)), (min(side, height), min(side, width))
        for block in draws[done : done + count].split(max(_PROPOSED_FEATURES // like.shape[1], 8)):
            tiles = torch.where(block[:, 5:, None, None] < 0.5, -1.0, 1.0).to(like)
            if not is_l2:
                yield from (
                    (row, None) for row in _placed(tiles, block[:, :2], size, (height, width))
                )
                continue
            shapes = _dipoles(*size).to(like)[(block[:, 4] < 0.5).long(), None]
            patterns = _placed(tiles * shapes, block[:, :2], size, (height, width))
            donors = _placed(tiles.abs(), block[:, 2:4], size, (height, width))
            yield from zip(patterns, donors, strict=True)
        done += count


def _placed(tiles: Tensor, places: Tensor, size: tuple[int, int], image: tuple[int, int]) -> Tensor:
    """Rows that are 0 but for a window of `size`, which holds a tile at a place from [0, 1)."""
    windows = []
    for place, side, room in zip(places.T, size, image, strict=True):
        first = place.mul(room - side + 1).long()
        windows.append(
            first.clamp_max_(room - side)[:, None] + torch.arange(side, device=first.device)
        )
    pixels = (windows[0][:, :, None] * image[1] + windows[1][:, None, :]).flatten(1)[:, None]
    values = tiles.expand(-1, -1, *size).flatten(2)
    rows = tiles.new_zeros(*tiles.shape[:2], math.prod(image))
    return rows.scatter_(2, pixels.expand_as(values), values).flatten(1)


@functools.lru_cache(maxsize=64)
def _dipoles(height: int, width: int) -> Tensor:
    """A bump above a dip, and a bump beside a dip, each of unit length."""

    def upright(height: int, width: int) -> Tensor:
        halves = torch.cat([_bump(height // 2, width), -_bump(height - height // 2, width)])
        return halves / halves.norm()

    return torch.stack([upright(height, width), upright(width, height).T])


def _bump(height: int, width: int) -> Tensor:
    """Nested rectangles around the middle, of which the k-th adds 1 / k^2. It has unit length."""
    rows, columns = ((torch.arange(size) - size // 2).abs() for size in (height, width))
    layers = torch.arange(max(height, width) // 2 + 1, 0, -1, dtype=torch.float32)
    bump = layers.pow(-2).cumsum(0).flip(0)[torch.maximum(rows[:, None], columns)]
    return bump / bump.norm()
