"""Square: a random search that needs only the model's scores."""

import bisect
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.engine import EngineOptions, Objective
from robustkernels.attacks.keyed_noise import derived_seed
from robustkernels.attacks.objectives import Loss, make_objective
from robustkernels.attacks.problem import Bounds, Budget
from robustkernels.attacks.search import Ball, Outcome, Search, copy_rows, open_search
from robustkernels.attacks.working_set import WorkingSet
from robustkernels.ops.square_step import square_step_

# A window covers this share of the image at first, and half as much after each of these queries.
_FIRST_SHARE = 0.8
_HALVINGS = (10, 50, 200, 500, 1000, 2000, 4000, 6000, 8000)
_L2_TILES = 5  # Along the shorter side of the first perturbation.


@untraced
def square(
    model: Model,
    x: Tensor,
    y: Tensor | None = None,
    *,
    eps: Budget,
    norm: str = "linf",
    queries: int = 5000,
    loss: Loss | None = None,
    targeted: bool = False,
    bounds: Bounds = (0, 1),
    mask: Tensor | None = None,
    generator: torch.Generator | None = None,
    options: EngineOptions | None = None,
) -> Tensor:
    """The Square attack (Andriushchenko et al., 2020). It takes no gradient of the model.

    `loss` is "margin", or "ce" if `targeted`, unless given. Inputs [B, D] and [B, C, D] count as
    images one pixel high. A sample that is not fooled comes back at its highest loss.
    """
    ball = Ball(eps, norm, bounds, mask)
    with open_search("square", model, x, y, ball, targeted, generator, options, queries) as search:
        if search is None:
            return x.detach().clone()
        search.problem.check_counts(0, queries=queries)
        if loss == "kl":
            raise ValueError('square: loss must be "margin", "ce", "dlr" or a function, not "kl"')
        return search.result(run_square(search, queries, loss or ("ce" if targeted else "margin")))


def run_square(search: Search, queries: int = 5000, loss: Loss = "margin") -> Tensor:
    """Attacks the samples that stand, and returns each one's point of highest loss."""
    objective = make_objective(search.engine, loss, search.targeted)
    attempts = search.problem.clean.clone()
    if len(samples := search.standing()):
        start = patterned_start(search, samples, "square")
        outcome = wander(search, samples, start, objective, range(queries), "square")
        search.confirm(samples, outcome)
        attempts[samples] = outcome.points
    return attempts


def patterned_start(search: Search, samples: Tensor, purpose: object) -> Tensor:
    """Vertical stripes for Linf, and a grid of bumps for L2."""
    channels, height, width = search.image_shape
    if search.norm == "linf":
        signs = search.noise(samples, purpose, channels * width).sign_()
        pattern = signs.view(-1, channels, 1, width).expand(-1, -1, height, -1)
        return search.displaced(samples, pattern.flatten(1))
    side = max((min(height, width) if height > 1 else width) // _L2_TILES, 1)
    tall = min(side, height)
    rows, columns = height // tall, width // side
    noise = search.noise(samples, purpose, (channels + 1) * rows * columns)
    noise = noise.view(-1, channels + 1, rows, 1, columns, 1)
    upright, lying = (_dipole(tall, side, turned).to(noise)[:, None] for turned in (False, True))
    tiles = torch.where(noise[:, :1] > 0, upright, lying) * noise[:, 1:].sign()
    pattern = noise.new_zeros(len(samples), channels, height, width)
    top, left = (height - rows * tall) // 2, (width - columns * side) // 2
    grid = tiles.flatten(4).flatten(2, 3)
    pattern[..., top : top + rows * tall, left : left + columns * side] = grid
    return search.displaced(samples, pattern.flatten(1))


def wander(
    search: Search,
    samples: Tensor,
    start: Tensor,
    objective: Objective,
    queries: Sequence[int],
    purpose: object,
) -> Outcome:
    """One run from each row of `start`. `queries` are places in the schedule of window sizes."""
    engine, outcome = search.engine, Outcome.at(start)
    value, _, success = objective(engine.logits(start), search.labels[samples])
    batch = search.working_set(
        samples,
        x_adv=start.clone(),  # The last candidate. The next step keeps it if it was accepted.
        best=torch.empty_like(start),
        accepted=torch.ones_like(success),
        value=value.nan_to_num(-math.inf),
    )
    for proposal in _proposals(search, queries, purpose):
        batch.finish(success, *zip(outcome, (batch.x_adv, batch.value, success), strict=True))
        if not batch.shrink():
            return outcome
        is_new = _move(search, batch, proposal)
        # A window may be set already. Only a CPU can list the others without waiting.
        changed = is_new.nonzero()[:, 0] if is_new.is_cpu else None
        if changed is None or len(changed) == len(batch):
            value, _, success = objective(engine.logits(batch.x_adv), batch.labels)
        else:
            value, success = batch.value.clone(), torch.zeros_like(batch.running)
            if len(changed):
                logits = engine.logits(batch.x_adv.index_select(0, changed))
                value[changed], _, success[changed] = objective(logits, batch.labels[changed])
        batch.accepted = (value > batch.value) | success
        batch.value = torch.where(batch.accepted, value, batch.value)
    copy_rows(batch.best, batch.x_adv, batch.accepted)
    batch.finish(batch.running, *zip(outcome, (batch.best, batch.value, success), strict=True))
    return outcome


class _Proposal(NamedTuple):
    """One for the whole batch, so that a window is a plain slice."""

    window: tuple[slice, ...]
    donor: tuple[slice, ...]  # For L2: the window that gives up its share of the budget.
    signs: Tensor  # [C, 1, 1]
    turned: bool


def _proposals(search: Search, queries: Sequence[int], purpose: object) -> Iterator[_Proposal]:
    channels, height, width = search.image_shape
    generator = torch.Generator().manual_seed(derived_seed(search.seed, purpose))
    draws = torch.rand(len(queries), 5 + channels, generator=generator, device="cpu")
    all_signs = torch.where(draws[:, 5:, None, None] < 0.5, -1.0, 1.0).to(search.eps)
    for query, (*places, turn), signs in zip(
        queries, draws[:, :5].tolist(), all_signs, strict=True
    ):
        area = height * width * _FIRST_SHARE / 2 ** bisect.bisect_left(_HALVINGS, query)
        side = round(math.sqrt(area) if height > 1 else area)
        side = max(side, 1) if search.norm == "linf" else max(side, 3) | 1
        spans = []
        for place, room in zip(places, (height, width) * 2, strict=True):
            first = int(place * (room - min(side, room) + 1))
            spans.append(slice(first, first + side))
        yield _Proposal((slice(None), *spans[:2]), (slice(None), *spans[2:]), signs, turn < 0.5)


def _move(search: Search, batch: WorkingSet, proposal: _Proposal) -> Tensor:
    """Makes the next candidates, and says which are new.

    Linf sets a window of each channel to one end of its range. L2 moves the budget of the donor,
    and whatever clipping has freed, into a bump in the window.
    """
    pattern = batch.clean.new_zeros(search.image_shape)
    window = pattern[proposal.window]
    tensors = batch.x_adv, batch.clean, batch.best, batch.accepted, batch.eps, pattern.view(-1)
    region: dict[str, Any] = dict(bounds=search.problem.bounds, mask=batch.mask)
    if search.norm == "linf":
        window.copy_(proposal.signs)
        return square_step_(*tensors, **region)
    window.copy_(proposal.signs * _dipole(*window.shape[1:], proposal.turned, window.device))
    donor = torch.zeros_like(pattern)
    donor[proposal.donor] = 1
    is_new = square_step_(*tensors, donor=donor.view(-1), channels=len(pattern), **region)
    search.step(batch, batch.x_adv, batch.clean, 0.0)  # Rounding may have left the ball.
    return is_new


@functools.lru_cache(maxsize=64)
def _dipole(height: int, width: int, turned: bool, device: torch.device | str = "cpu") -> Tensor:
    """A bump above a dip, or beside it if `turned`, of unit length."""
    if turned:
        return _dipole(width, height, False, device).T
    halves = torch.cat([_bump(height // 2, width), -_bump(height - height // 2, width)])
    return (halves / halves.norm()).to(device)


def _bump(height: int, width: int) -> Tensor:
    """Nested rectangles around the middle, of which the k-th adds 1 / k^2. It has unit length."""
    rows, columns = ((torch.arange(size) - size // 2).abs() for size in (height, width))
    layers = torch.arange(max(height, width) // 2 + 1, 0, -1, dtype=torch.float32)
    bump = layers.pow(-2).cumsum(0).flip(0)[torch.maximum(rows[:, None], columns)]
    return bump / bump.norm()
