"""`eps="minimal"`: brackets each sample's smallest perturbation by attacks in smaller balls."""

import torch
from torch import Tensor

from robustkernels.attacks import AttackContext, Outcome
from robustkernels.attacks.apgd import apgd_from
from robustkernels.attacks.fmn import fmn_from
from robustkernels.evaluation.checks import widest_radii
from robustkernels.evaluation.targets import nearest_classes
from robustkernels.reference.attack_loss import FOOLED

# The search ends when the attacks have failed in a ball this share smaller than the best example.
_PRECISION = 0.0005
_MOST_CUT, _MOST_ROUNDS = 0.5, 30
_FMN_STEPS, _FMN_TARGETS = 60, 9
_LINE_STEPS, _SHORT_ROUNDS, _SHORT_STEPS = 12, 8, 15


class MinimalSearch:
    """Each round's attacks run just inside the best example. After a success the cut is deeper."""

    def __init__(self, context: AttackContext) -> None:
        self.context, self._rounds, self._seed = context, 0, context.noise.seed
        self._widest = widest_radii(context.region).cpu().double()
        self._withstood = torch.zeros_like(self._widest)
        self._cut = torch.full_like(self._widest, _PRECISION)
        self._radii = self._widest
        self._is_open = context.is_remaining().cpu()

    def estimate(self) -> None:
        """A first example for each sample, by FMN."""
        context = self.context
        self._aim_inside(self._is_open, 1e-6)
        samples = context.remaining()
        context.verify(fmn_from(context, samples, _FMN_STEPS), stretch=True)
        if context.targeted or context.clean_logits.shape[1] == 2:
            return
        self._aim_inside(self._is_open, 1e-6)
        for classes in nearest_classes(context, _FMN_TARGETS).T[:_FMN_TARGETS]:
            self._aim_inside(self._is_open, 1e-6)
            context.verify(
                fmn_from(context, samples, _FMN_STEPS // 2, classes[samples]), stretch=True
            )

    def next_round(self) -> bool:
        """Sets the radii, and says whether any sample's bracket is still open."""
        found = self.context.findings.distances
        if self._rounds:
            is_fooled = found <= self._radii
            self._withstood = torch.where(is_fooled | ~self._is_open, self._withstood, self._radii)
            self._withstood.masked_fill_(self._withstood >= found, 0)  # That failure was bad luck.
            self._cut = torch.where(is_fooled, (4 * self._cut).clamp_max(_MOST_CUT), self._cut)
        if self.context.region.norm.counts:  # What withstands 3 changes withstands 3.9.
            self._withstood = self._withstood.floor() + (1 - 1e-9)
        nearest = found * (1 - _PRECISION)
        self._is_open &= self._withstood < nearest.minimum(self._widest) * (1 - 1e-9)
        halfway = (self._withstood + found) / 2
        self._radii = (
            (found * (1 - self._cut)).maximum(halfway).minimum(nearest).minimum(self._widest)
        )
        self._rounds += 1
        self.context.set_radius(self._radii, self._is_open)
        self.context.noise = self.context.noise.reseeded(self._seed, self._rounds)
        return bool(self._is_open.any()) and self._rounds <= _MOST_ROUNDS

    def tighten(self, has_gradients: bool) -> None:
        """Cheaply shortens the examples that are new: along their line, then by short warm runs."""
        context = self.context
        is_new = self._is_open & (context.findings.distances <= self._radii)
        cut = torch.full_like(self._widest, 0.02)
        self._along_the_line(is_new)
        for _ in range(_SHORT_ROUNDS if has_gradients else 0):
            radii = self._aim_inside(is_new, cut)
            if not len(samples := context.remaining()):
                break
            region, found = context.region[samples], context.findings
            start = region.step_(region.points_of(found.examples[samples]), region.clean, 0.0)
            targets = None if context.targeted else found.predictions[samples].clamp_min(0)
            outcome = apgd_from(
                context, samples, start, context.objective(), _SHORT_STEPS, targets, first_step=0.1
            )
            context.verify(outcome)
            is_fooled = is_new & (found.distances <= radii)
            self._along_the_line(is_fooled)
            cut = torch.where(is_fooled, (2 * cut).clamp_max(_MOST_CUT), cut / 4)
            is_new &= cut > _PRECISION / 4

    def _along_the_line(self, chosen: Tensor) -> None:
        """Bisects between each clean input and its example."""
        context = self.context
        self._aim_inside(chosen, 1e-6)
        if not len(samples := context.remaining()):
            return
        region, margin, labels = (
            context.region[samples],
            context.objective(),
            context.labels[samples],
        )
        far = region.points_of(context.findings.examples[samples])
        low, high = torch.zeros_like(region.eps), torch.ones_like(region.eps)
        for _ in range(_LINE_STEPS):
            middle = (low + high) / 2
            logits = context.logits(samples, region.clean.lerp(far, middle[:, None]))
            is_fooled = margin(logits, samples, labels)[2] >= FOOLED
            low, high = torch.where(is_fooled, low, middle), torch.where(is_fooled, middle, high)
        context.verify(Outcome(samples, region.clean.lerp(far, high[:, None]), high, high < 1))

    def _aim_inside(self, chosen: Tensor, cut: Tensor | float) -> Tensor:
        radii = (self.context.findings.distances * (1 - cut)).minimum(self._widest)
        self.context.set_radius(radii, chosen)
        return radii
