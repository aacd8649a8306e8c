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
from robustkernels.engine.classifier import NO_CLASS
from robustkernels.reference.attack_loss import FOOLED, ROBUST

# A sound model shows each sign on a few images. A warning takes this many, and this share of those
# that were classified correctly.
_LEAST_IMAGES = 3
_LEAST_SHARE = 0.04
_UNBOUNDED_STEPS = 50
_UNBOUNDED_RADIUS = 100  # Without bounds: in units of the sample's largest value, plus eps.


class Probes:
    """Gathers the evidence in one pool, as flags for each sample. It changes no sample's result."""

    def __init__(self, context: AttackContext) -> None:
        self.context, engine, samples = context, context.engine, context.samples
        self.evidence: dict[str, Tensor] = {}
        self._has_iterated = False
        inputs, is_correct, logits = (
            context.region.inputs,
            context.is_remaining(),
            context.clean_logits,
        )
        self.flag("correct", is_correct)
        self.flag("nan_logits", context.clean_predictions == NO_CLASS)
        change, size = (
            each.nan_to_num(0, 0, 0).abs().amax(1)
            for each in (engine.predict(inputs, samples)[0] - logits, logits)
        )
        self.flag("randomised", change > engine.tolerance * size)

        gradient = engine.own_gradient(context.objective("ce"), inputs, samples, context.labels)
        self.has_gradients = gradient is not None
        self._one_step_only = torch.zeros_like(is_correct)
        if gradient is None:
            self.flag("zero_gradient", is_correct)
            self.flag("no_gradient", is_correct)
        elif len(correct := context.remaining()):
            self.flag("zero_gradient", is_correct & (gradient == 0).all(1))
            self.flag("non_finite_gradient", is_correct & ~gradient.isfinite().all(1))
            region, slopes = context.region[correct], gradient[correct].nan_to_num()
            slopes = slopes if region.scale is None else slopes * region.scale
            runs = ActiveSamples(
                context, correct, region.step_(region.clean.clone(), slopes, region.eps)
            )
            self._one_step_only[correct] = (
                runs.score(context.objective())[1][: len(correct)] >= FOOLED
            )
        self._one_step_only = self._one_step_only.cpu()

    def flag(self, sign: str, flags: Tensor) -> None:
        self.evidence[sign] = flags.cpu() | self.evidence.get(sign, False)

    def note(self, kind: Kind, fooled: Tensor, follows_gradients: bool) -> None:
        """After each stage. Only what the gradient attacks had the first try at is a sign."""
        if kind == "black-box" and (follows_gradients or not self.has_gradients):
            self.flag("black_box", fooled)
        self._has_iterated |= kind == "gradient"
        if kind == "gradient" or not follows_gradients:
            self._one_step_only &= ~fooled

    def finish(self) -> None:
        """After the attacks at the largest radius."""
        if self._has_iterated:
            self.flag("one_step", self._one_step_only)
        region, samples = self.context.region, self.context.remaining()
        if not (self.has_gradients and len(samples)):
            return
        reach = _UNBOUNDED_RADIUS * (region.clean.abs().amax(1) + region.eps)
        if region.widest < math.inf:
            reach = torch.full_like(reach, region.widest)
        wide = copy.copy(self.context)
        wide.region = replace(region, eps=reach * region.norm.diameter(region.clean.shape[1]))
        outcome = apgd_from(
            wide, samples, region.clean[samples], wide.objective("ce"), _UNBOUNDED_STEPS
        )
        # A mask can make a sample robust at any radius.
        is_free = True if region.mask is None else region.mask[samples].all(1)
        withstood = (outcome.verdict == ROBUST) & is_free
        self.flag(
            "unbounded",
            torch.zeros_like(reach, dtype=torch.bool).index_copy_(0, samples, withstood),
        )


def warnings_from(evidence: Counter[str]) -> list[str]:
    correct = evidence["correct"]
    common = max(min(_LEAST_IMAGES, correct), _LEAST_SHARE * correct, 1)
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
            evidence["randomised"],
            1,
            "Randomised model: two passes disagree on {} images. These attacks assume a fixed "
            "model, and a failure here may be one unlucky draw. Fix its randomness, or attack its "
            "mean over many draws.",
        ),
        (
            evidence["zero_gradient"],
            common,
            "Zero gradients: the loss is flat at {} of the {} correct images, which blinds the "
            "gradient attacks. Give steps such as rounding a smooth backward pass." + only_square,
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
            "and a stronger attack would find more.",
        ),
        (
            evidence["one_step"],
            max(common, _LEAST_IMAGES),
            "One step beats many: a single gradient step fooled {} of the {} correct images that "
            "the iterative attacks did not. The gradients mislead away from the data.",
        ),
        (
            evidence["unbounded"],
            common,
            "Accuracy at an unbounded eps: {} of the {} correct images withstood a gradient attack "
            "that was free to change them entirely. That attack is failing, whatever the radius.",
        ),
        (
            evidence["strayed"],
            1,
            "Examples outside the threat model: an attack's results for {} of the {} images "
            "left the ball, the bounds or the mask. They were judged after being projected back.",
        ),
    ]
    return [text.format(count, correct) for count, least, text in signs if count >= least]
