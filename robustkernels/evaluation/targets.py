"""Which classes to aim at, of a model that has too many to try them all (after MALT, 2024)."""

import math

import torch
from torch import Tensor

from robustkernels.attacks import ActiveSamples, AttackContext

_PROBES, _BLOCK, _MOST_MEASURED = 32, 16, 1024
# A class is measured if its boundary could be in reach were its estimate too high by this factor.
_DOUBT = 1.6


def nearest_classes(context: AttackContext, count: int) -> Tensor:
    """[B, K]: each remaining sample's other classes, by the distance of their linearised boundary.

    A class with a low logit can be the nearest, if its gradient is steep. Random probes estimate
    every class's steepness at once, and then only the promising ones take a backward pass.
    """
    ranking, samples = context.likeliest_classes(count), context.remaining()
    if context.clean_logits.shape[1] <= max(count + 1, 10) or not len(samples):
        return ranking
    labels = context.labels[samples, None]
    leads = _leads(context.clean_logits[samples], labels)
    searched = _leads(context.logits(samples, context.region.clean[samples]), labels)
    squares = torch.zeros_like(leads)
    for probe in range(_PROBES):
        logits = context.logits(samples, context.random_start(samples, ("probe", probe)))
        squares += (_leads(logits, labels) - searched).nan_to_num_(0, 0, 0).square_()
    estimates = (leads / squares.sqrt()).nan_to_num_(1e30).scatter_(1, labels, math.inf)
    order = estimates.argsort(dim=1, stable=True)[:, : min(leads.shape[1] - 1, _MOST_MEASURED)]

    distances = torch.full_like(leads, math.inf)  # In radii.
    rows = torch.arange(len(samples), device=samples.device)
    for first in range(0, order.shape[1], _BLOCK):
        for classes in order[rows, first : first + _BLOCK].T:
            reach = _reach(context, samples[rows], classes)
            distances[rows, classes] = (leads[rows, classes] / reach).nan_to_num(1e30, 1e30)
        measured, last = distances[rows], order[rows, min(first + _BLOCK, order.shape[1]) - 1]
        least_ratio = (measured / estimates[rows]).nan_to_num(math.inf, math.inf).amin(1)
        could_be_nearest = estimates[rows, last] * least_ratio < _DOUBT * measured.amin(
            1
        ).clamp_max(1)
        if not len(rows := rows[could_be_nearest]):
            break
    ranking[samples] = distances.argsort(dim=1, stable=True)[:, : ranking.shape[1]]
    return ranking


def _leads(logits: Tensor, labels: Tensor) -> Tensor:
    return logits.gather(1, labels) - logits


def _reach(context: AttackContext, samples: Tensor, classes: Tensor) -> Tensor:
    """How much of the label's lead over each class a linear model would lose within the ball."""
    active = ActiveSamples(context, samples, context.region.clean[samples], target_classes=classes)
    gradient, region = active.ascent(context.objective()).gradient, active.region
    shifts = region.step_(active.x_adv, gradient, 2 * region.eps) - region.clean
    return (gradient * shifts).sum(1)[: len(samples)].clamp_min(0)
