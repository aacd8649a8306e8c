"""How near the attacks have come to fooling each sample, with each class."""

import math

import torch
from torch import Tensor

from robustkernels.attacks.search import Outcome, Search


class Prospects:
    """`gaps[b, c]` is the label's least lead over class c so far, as a share of its clean lead.

    It starts at 1 and an attack succeeds below 0, whatever the scale of the logits. `spread[b]` is
    the most by which two runs with one aim have differed: near 0, another run will find no more.
    """

    def __init__(self, search: Search) -> None:
        self.search = search
        self._clean_leads = self._leads(search.clean_logits, search.labels)
        self._clean_leads.clamp_min_(torch.finfo(self._clean_leads.dtype).tiny)
        self.gaps = torch.where(self._clean_leads.isfinite(), 1.0, math.inf).to(search.eps)
        self.spread = torch.zeros_like(search.eps)
        self.best_points = search.problem.clean.clone()
        self._best_leads = self._clean_leads.amin(1)
        self._was_aimed_at = torch.zeros_like(self.gaps, dtype=torch.bool)

    def gap(self, samples: Tensor) -> Tensor:
        return self.gaps[samples].amin(1)

    def nearest(self, samples: Tensor, rank: int) -> tuple[Tensor, Tensor]:
        """Each sample's gap of this rank, from 0, and its class."""
        gaps, classes = self.gaps[samples].sort(dim=1, stable=True)
        return gaps[:, rank], classes[:, rank]

    def record(self, samples: Tensor, outcome: Outcome, rivals: Tensor | None = None) -> None:
        """Takes one run for each of `samples`. With `rivals`, the runs count towards the spread."""
        self.search.confirm(samples, outcome)
        leads = self._leads(self.search.engine.logits(outcome.points), self.search.labels[samples])
        gaps = (leads / self._clean_leads[samples]).nan_to_num(math.inf, math.inf)
        if rivals is not None:
            change = (gaps.gather(1, rivals[:, None])[:, 0] - self.gaps[samples, rivals]).abs()
            change = torch.where(self._was_aimed_at[samples, rivals], change.nan_to_num(1, 1), 0)
            self.spread[samples] = self.spread[samples].maximum(change)
            self._was_aimed_at[samples, rivals] = True
        self.gaps[samples] = self.gaps[samples].minimum(gaps)
        lead = leads.amin(1)
        is_better = lead < self._best_leads[samples]
        self.best_points[samples[is_better]] = outcome.points[is_better]
        self._best_leads[samples[is_better]] = lead[is_better]

    @staticmethod
    def _leads(logits: Tensor, labels: Tensor) -> Tensor:
        leads = logits.gather(1, labels[:, None]) - logits
        return leads.nan_to_num(math.inf, math.inf).scatter_(1, labels[:, None], math.inf)
