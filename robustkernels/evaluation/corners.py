"""For L1 and L0 without a gradient: moves each feature alone, and then the best ones together."""

import torch
from torch import Tensor

from robustkernels.attacks import ActiveSamples, AttackContext, Outcome

MOST_FEATURES = 5000  # A sample takes a query for each, so beyond this random search does better.
_ROWS_AT_ONCE, _TARGETS = 256, 9


def best_corner(context: AttackContext, sample: Tensor) -> Outcome:
    """For one sample, the best of all those points. On a linear model there is none better."""
    region, label, margin = context.region[sample], context.labels[sample], context.objective()
    clean = region.clean
    above, below = region.bounds[1] - clean, clean - region.bounds[0]
    moves = torch.where(above >= below, above, -below)[0]
    moves = moves if region.norm.counts else moves.clamp(-region.eps, region.eps)
    moves = moves if region.mask is None else moves * region.mask[0]
    if not len(features := moves.nonzero()[:, 0]):
        return Outcome.unstarted(sample, clean)

    def moved_alone(chosen: Tensor) -> Tensor:
        points = clean.repeat(len(chosen), 1)
        return region.clip(points.scatter_add_(1, chosen[:, None], moves[chosen, None]))

    logits = torch.cat(
        [
            context.logits(sample.expand(len(chosen)), moved_alone(chosen))
            for chosen in features.split(_ROWS_AT_ONCE)
        ]
    )
    values, _, verdicts = margin(logits, sample.expand(len(logits)), label.expand(len(logits)))
    alone = moved_alone(features[_best_row(values, verdicts)])

    # For each class, the slopes of its lead over the label. A target's is its lead over the class.
    sign, before = -1 if context.targeted else 1, context.logits(sample, clean)
    leads, clean_leads = (sign * (z - z[:, label]) for z in (logits, before))
    slopes = clean.new_zeros(logits.shape[1], clean.shape[1])
    slopes[:, features] = ((leads - clean_leads).T / moves[features]).nan_to_num_(0, 0, 0)
    corners = context.region[sample.expand(len(slopes))].displaced(slopes)
    expected = clean_leads[0] + (0 if context.targeted else (slopes * (corners - clean)).sum(1))
    ranking = (sign * expected).index_fill_(0, label, -torch.inf).argsort(descending=True)
    points = torch.cat([alone, corners[ranking[:_TARGETS]]])
    scores = ActiveSamples(context, sample.repeat(len(points)), points).score(margin)
    values, verdicts = (each[: len(points)] for each in scores)
    best = _best_row(values, verdicts)
    return Outcome(sample, points[best], values[best], verdicts[best])


def _best_row(values: Tensor, verdicts: Tensor) -> Tensor:
    ranked = values.nan_to_num(0).masked_fill(verdicts < verdicts.max(), -torch.inf)
    return ranked.argmax(0, keepdim=True)
