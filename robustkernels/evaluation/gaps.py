"""How near the attacks have come to fooling each sample, with each class."""

import math

import torch
from torch import Tensor

from robustkernels.attacks import AttackContext, Outcome


class GapTracker:
    """`gaps[b, c]` is the label's least lead over class c so far, as a share of its clean lead.

    It starts at 1 and an attack succeeds below 0, whatever the scale of the logits. `spread[b]` is
    the most by which two runs with one target have differed: near 0, another run will find no more.
    """

    def __init__(self, context: AttackContext) -> None:
        self.context = context
        self._clean_leads = self._leads(context.clean_logits, context.labels)
        self._clean_leads.clamp_min_(torch.finfo(self._clean_leads.dtype).tiny)
        self.gaps = torch.where(self._clean_leads.isfinite(), 1.0, math.inf).to(context.region.eps)
        self.spread = torch.zeros_like(context.region.eps)
        self.best_points = context.region.clean.clone()
        self._best_leads = self._clean_leads.amin(1)
        self._was_targeted = torch.zeros_like(self.gaps, dtype=torch.bool)

    def gap(self, samples: Tensor) -> Tensor:
        return self.gaps[samples].amin(1)

    def nearest(self, samples: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Each sample's gap of this rank, from 0, and its class."""
        gaps, classes = self.gaps[samples].sort(dim=1, stable=True)
        return gaps[:, rank], classes[:, rank]

    def record(self, outcome: Outcome, targets: Tensor | None = None) -> None:
        """Takes at most one run a sample. With `targets`, the runs count towards the spread."""
        samples = outcome.samples
        self.context.verify(outcome)
        leads = self._leads(
            self.context.logits(samples, outcome.points), self.context.labels[samples]
        )
        gaps = (leads / self._clean_leads[samples]).nan_to_num(math.inf, math.inf)
        if targets is not None:
            change = (gaps.gather(1, targets[:, None])[:, 0] - self.gaps[samples, targets]).abs()
            change = torch.where(self._was_targeted[samples, targets], change.nan_to_num(1, 1), 0)
            self.spread[samples] = self.spread[samples].maximum(change)
            self._was_targeted[samples, targets] = True
        self.gaps[samples] = self.gaps[samples].minimum(gaps)
        lead = leads.amin(1)
        is_better = lead < self._best_leads[samples]
        self.best_points[samples[is_better]] = outcome.points[is_better]
        self._best_leads[samples[is_better]] = lead[is_better]

    def _leads(self, logits: Tensor, labels: Tensor) -> Tensor:
        own = labels[:, None]
        leads = (
            (logits.gather(1, own) - logits)
            .nan_to_num(math.inf, math.inf)
            .scatter_(1, own, math.inf)
        )
        if not self.context.targeted:
            return leads
        # The one class that counts is the target, which has to overtake all the others.
        return torch.full_like(leads, math.inf).scatter_(1, own, -leads.amin(1, keepdim=True))
