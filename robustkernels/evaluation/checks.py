"""Signs that an evaluation overstates robustness, after Athalye et al. (2018)."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from robustkernels.attacks.apgd import ascend
from robustkernels.attacks.search import Outcome, Search
from robustkernels.evaluation.report import Stage

# A sound model shows each sign on a few images. A warning takes this many, and this share of those
# that were classified correctly.
_LEAST_IMAGES = 3
_LEAST_SHARE = 0.04
_UNBOUNDED_STEPS = 50
_UNBOUNDED_RADIUS = 100  # Without bounds: in units of the sample's largest value, plus eps.


def one_step(search: Search, samples: Tensor, gradient: Tensor) -> Outcome:
    """FGSM, from the gradient at the clean input."""
    batch = search.working_set(samples)
    points = search.step(batch, batch.clean.clone(), gradient, batch.eps)
    value, _, success = search.loss(search.engine.logits(points), batch.labels)
    return Outcome(points, value, success)


class Probes:
    """Counts the evidence in one chunk. It changes no sample's result."""

    def __init__(self, search: Search) -> None:
        self.search, engine = search, search.engine
        samples, clean = search.standing(), search.problem.clean
        self.evidence = Counter(
            correct=len(samples), nan_logits=int(search.clean_logits.isnan().any(1).sum())
        )
        change = (engine.own_logits(clean) - search.clean_logits).nan_to_num(0, 0, 0).abs().amax(1)
        size = search.clean_logits.nan_to_num(0, 0, 0).abs().amax(1)
        self.evidence["randomised"] = int((change > engine.tolerance * size).sum())

        self.objective = partial(search.loss, kind="log_odds")
        gradient = engine.raw_gradient(self.objective, clean, search.labels)
        self.has_gradients = gradient is not None
        self.fell_to_one_step: list[int] = []
        if gradient is None:
            self.evidence["zero_gradient"] = self.evidence["no_gradient"] = len(samples)
        elif len(samples):
            gradient = gradient[samples]
            self.evidence["zero_gradient"] = int((gradient == 0).all(1).sum())
            self.evidence["non_finite_gradient"] = int((~gradient.isfinite()).any(1).sum())
            success = one_step(search, samples, gradient.nan_to_num()).success
            self.fell_to_one_step = samples[success].tolist()

    def finish(self, found_by: Sequence[str | None]) -> None:
        """After the attacks at the largest radius."""
        missed = (None, "fgsm", "square")
        self.evidence["one_step"] = sum(found_by[i] in missed for i in self.fell_to_one_step)
        search, samples = self.search, self.search.standing()
        if self.has_gradients and len(samples):
            start = search.problem.clean[samples]
            reach = _UNBOUNDED_RADIUS * (start.abs().amax(1) + search.eps[samples])
            if search.problem.widest < math.inf:
                reach = torch.full_like(reach, search.problem.widest)
            if search.norm == "l2":
                reach *= math.sqrt(start.shape[1])
            outcome = ascend(
                search, samples, start, self.objective, [], _UNBOUNDED_STEPS, eps=reach
            )
            self.evidence["unbounded"] = int((~outcome.success).sum())


def warnings_from(evidence: Counter[str], stages: Sequence[Stage]) -> list[str]:
    correct = evidence["correct"]
    common = max(min(_LEAST_IMAGES, correct), _LEAST_SHARE * correct, 1)
    black_box = max(stage.fooled for stage in stages if stage.name == "square")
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
            black_box,
            max(common, _LEAST_IMAGES),
            "Black-box beats white-box: Square fooled {} of the {} correct images after every "
            "gradient attack had failed on them. The gradients are probably masked, and a stronger "
            "attack would find more.",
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
    ]
    return [text.format(count, correct) for count, least, text in signs if count >= least]
