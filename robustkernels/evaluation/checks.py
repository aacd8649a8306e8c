"""Signs that an evaluation overstates robustness, after Athalye et al. (2018)."""

import copy
import math
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from robustkernels.attacks import ActiveSamples, AttackContext
from robustkernels.attacks.apgd import apgd_from
from robustkernels.attacks.public import Kind
from robustkernels.attacks.region import Region
from robustkernels.engine.classifier import NO_CLASS
from robustkernels.evaluation.whole_batches import WholeBatchContext
from robustkernels.reference.attack_loss import FOOLED, ROBUST

# A sound model shows each sign on a few images. A warning takes this many, and this share of those
# that were classified correctly.
_LEAST_IMAGES = 3
_LEAST_SHARE = 0.04
_UNBOUNDED_STEPS = 50
_UNBOUNDED_RADIUS = 100  # Without bounds: in units of the sample's largest value, plus eps.


# The search for jumps follows so many samples, in so many steps. On sound networks jumps make up
# under a hundredth of the loss's changes, and with k-winners-take-all about half.
_PATHS, _PATH_STEPS, _JUMP_SHARE = 16, 16, 0.03
_MASKING = ("zero_gradient", "non_finite_gradient", "black_box", "one_step", "unbounded")
_CURES = (
    " Wrap a step that has no gradient in rk.nn.StraightThrough, or take the gradients from a "
    "smooth model with surrogate=."
)


def widest_radii(region: Region) -> Tensor:
    """For each sample, a radius that lets an attack change it entirely."""
    reach = _UNBOUNDED_RADIUS * (region.clean.abs().amax(1) + region.eps.clamp(1e-3, 1e3))
    if region.widest < math.inf:
        reach = torch.full_like(reach, region.widest)
    return region.norm.diameter(region.clean.shape[1], reach)


def _common(correct: int) -> float:
    return max(min(_LEAST_IMAGES, correct), _LEAST_SHARE * correct, 1)


class Probes:
    """Gathers the evidence in one pool, as flags for each sample. It changes no sample's result."""

    def __init__(self, context: AttackContext) -> None:
        self.context, engine, region = context, context.engine, context.region
        self.evidence: dict[str, Tensor] = {}
        self.is_finished = self._has_iterated = self._is_rough = False
        is_correct, correct = context.is_remaining(), context.remaining()
        self.flag("correct", is_correct)
        self.flag("nan_logits", context.clean_predictions == NO_CLASS)
        objective = context.objective("ce")
        gradient = engine.own_gradient(objective, region.inputs, context.samples, context.labels)
        self.has_gradients = gradient is not None
        self._one_step_only = torch.zeros(len(is_correct), dtype=torch.bool, device="cpu")
        if gradient is None:
            self.flag("zero_gradient", is_correct)
            self.flag("no_gradient", is_correct)
            return
        self.flag("zero_gradient", is_correct & (gradient == 0).all(1))
        self.flag("non_finite_gradient", is_correct & ~gradient.isfinite().all(1))
        if isinstance(context, WholeBatchContext):
            self.flag("mixing", torch.ones_like(is_correct))
        # No one pass tells success or failure.
        self.is_finished = type(context) is not AttackContext or engine.draws > 1
        if len(correct) and not isinstance(context, WholeBatchContext):
            region, slopes = region[correct], gradient[correct].nan_to_num()
            slopes = slopes if region.scale is None else slopes * region.scale
            points = region.step_(region.clean.clone(), slopes, region.eps)
            if not self.is_finished:
                verdict = ActiveSamples(context, correct, points).score(objective)[1]
                self._one_step_only[correct.cpu()] = (verdict[: len(correct)] >= FOOLED).cpu()
            # Of a random model, nothing else would show that its surrogate misleads.
            if self.is_finished or not engine.surrogate:
                self._is_rough = self._has_jumps(correct[:_PATHS], points[:_PATHS])

    def flag(self, sign: str, flags: Tensor) -> None:
        self.evidence[sign] = flags.cpu() | self.evidence.get(sign, False)

    def is_common(self, sign: str) -> bool:
        count = int(self.evidence[sign].sum()) if sign in self.evidence else 0
        return count >= _common(int(self.evidence["correct"].sum()))

    def shows_masking(self) -> bool:
        return self._is_rough or any(map(self.is_common, _MASKING))

    def note(self, kind: Kind, fooled: Tensor, follows_gradients: bool) -> None:
        """After each stage. Only what the gradient attacks had the first try at is a sign."""
        if kind == "black-box" and (follows_gradients or not self.has_gradients):
            self.flag("black_box", fooled)
        self._has_iterated |= kind == "gradient"
        if kind == "gradient" or not follows_gradients:
            self._one_step_only &= ~fooled

    def finish(self) -> None:
        """After the attacks at the largest radius."""
        self.is_finished = True
        if self._has_iterated:
            self.flag("one_step", self._one_step_only)
        region, samples = self.context.region, self.context.remaining()
        if region.mask is not None:  # A mask can make a sample robust at any radius.
            samples = samples[region.mask[samples].all(1)]
        # So can a target: some classes are predicted nowhere.
        if not (self.has_gradients and len(samples)) or self.context.targeted:
            return
        wide = copy.copy(self.context)
        wide.region = replace(region, eps=widest_radii(region))
        outcome = apgd_from(
            wide, samples, region.clean[samples], wide.objective("ce"), _UNBOUNDED_STEPS
        )
        withstood = torch.zeros_like(region.eps, dtype=torch.bool)
        self.flag("unbounded", withstood.index_copy_(0, samples, outcome.verdict == ROBUST))

    def _has_jumps(self, samples: Tensor, ends: Tensor) -> bool:
        """Whether the loss changes along a line by more than the gradients on it account for."""
        context, region = self.context, self.context.region[samples]
        shares = torch.linspace(0, 1, _PATH_STEPS + 1, device=ends.device, dtype=ends.dtype)
        active, ascents = ActiveSamples(context, samples, ends.clone()), []
        active.region = replace(active.region, rounds_search=False)
        with context.engine.using(draws=1, draw_seed=0 if context.engine.draws > 1 else None):
            for share in shares:
                active.x_adv[: len(ends)] = region.clean.lerp(ends, share)
                ascents.append(active.ascent(context.objective("ce")))
        values, gradients, _ = (
            torch.stack(each)[:, : len(ends)] for each in zip(*ascents, strict=True)
        )
        slopes, changes = (
            (gradients * (ends - region.clean)).sum(2) / _PATH_STEPS,
            values.diff(dim=0),
        )
        expected = changes.clamp(slopes[:-1].minimum(slopes[1:]), slopes[:-1].maximum(slopes[1:]))
        size = context.clean_logits[samples].nan_to_num(0, 0, 0).abs().amax(1)
        jumps = (
            ((changes - expected).abs() - 2 * context.engine.tolerance * size).clamp_min(0).sum(0)
        )
        return bool((jumps / changes.abs().sum(0)).nanmean() > _JUMP_SHARE)


def warnings_from(evidence: Counter[str]) -> list[str]:
    correct = evidence["correct"]
    common = _common(correct)
    only_square = " The output has no gradient at all, so only Square ran." * bool(
        evidence["no_gradient"]
    )
    signs = [
        (
            evidence["nan_logits"],
            1,
            "Non-finite logits: the model returns NaN for {} clean images, which count as wrong.",
        ),
        (
            evidence["randomised"],  # Only in chunks of version 1.
            1,
            "Randomised model: two passes disagree on {} images, which an earlier release judged "
            "by single draws. Evaluate in a new folder for the expected accuracy.",
        ),
        (
            evidence["expected"],
            1,
            "Randomised model: each figure is the expected accuracy of one call, measured on fresh "
            "draws. An attacker who may try an input again and again does better.",
        ),
        (
            evidence["mixing"],
            1,
            "Mixed batches: a sample's logits depend on the rest of its batch, so each batch was "
            "attacked and scored as a whole. The figures hold for this batch size and order. Pass "
            "batch_size=1 to score each sample alone.",
        ),
        (
            evidence["escalated"],
            max(common, _LEAST_IMAGES),
            "Masked gradients: the model showed signs of them, so stronger attacks ran too, and "
            "fooled {} more of the {} correct images. An attack made for it may find more."
            + _CURES,
        ),
        (
            evidence["zero_gradient"],
            common,
            "Zero gradients: the loss is flat at {} of the {} correct images, which blinds the "
            "gradient attacks." + only_square + _CURES,
        ),
        (
            evidence["non_finite_gradient"],
            1,
            "Non-finite gradients: NaN or infinity at {} of the {} correct images. The attacks "
            "treat a NaN as 0, so they may be weaker than they should be.",
        ),
        (
            evidence["black_box"],
            max(common, _LEAST_IMAGES),
            "Black-box beats white-box: a black-box attack fooled {} of the {} correct images "
            "after every gradient attack had failed on them. The gradients are probably masked, "
            "and a stronger attack would find more." + _CURES,
        ),
        (
            evidence["one_step"],
            max(common, _LEAST_IMAGES),
            "One step beats many: a single gradient step fooled {} of the {} correct images that "
            "the iterative attacks did not. The gradients mislead away from the data." + _CURES,
        ),
        (
            evidence["unbounded"],
            common,
            "Accuracy at an unbounded eps: {} of the {} correct images withstood a gradient attack "
            "that was free to change them entirely. That attack is failing, whatever the radius."
            + _CURES,
        ),
        (
            evidence["strayed"],
            1,
            "Examples outside the threat model: an attack's results for {} of the {} images "
            "left the ball, the bounds or the mask. They were judged after being projected back.",
        ),
    ]
    return [text.format(count, correct) for count, least, text in signs if count >= least]
