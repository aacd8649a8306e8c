"""The exits of a multi-exit model, as further losses to ascend.

An average of softmaxes has almost no gradient from an exit that is sure of its answer. The exits'
own logits do not saturate, so they lead where the output cannot.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import unwrap_model
from robustkernels.attacks import AttackContext
from robustkernels.engine.classifier import Classifier
from robustkernels.engine.passes import Engine, Objective
from robustkernels.ops.branch_average import branch_average

MEAN = 1  # Head 0 is the model's output, and the exits come after the mean of their logits.
_PASSES_PER_SAMPLE = 100
_COMPARED = 4


class _AllHeads(nn.Module):
    """Side by side in one row: the model's output, the mean of the exits' logits, and each exit."""

    def __init__(self, front: nn.Module, model: Any, whole: Classifier) -> None:
        super().__init__()
        self.front, self.model, self.whole = front, model, whole
        self.is_branch_average = True  # Then one pass gives all the heads.

    def forward(self, x: Tensor) -> Tensor:
        exits = self.model.branches(self.front(x.clone()))
        exits = exits if isinstance(exits, Tensor) else torch.stack(list(exits), 1)
        output = branch_average(exits) if self.is_branch_average else self.whole(x)
        return torch.cat([output, exits.mean(1), exits.flatten(1)], dim=1)


@dataclass(frozen=True)
class Exits:
    context: AttackContext
    engine: Engine
    heads: int
    clean_means: Tensor

    @staticmethod
    def of(context: AttackContext) -> "Exits | None":
        """None unless the model, or the last layer of a sequence, has `branches(x)`."""
        main = context.engine
        last, front = main.classifier.model, nn.Sequential()
        while type(last) is nn.Sequential and len(last):
            front, last = front + last[:-1], unwrap_model(last[-1])
        if context.targeted or main.surrogate or not callable(getattr(last, "branches", None)):
            return None
        heads, classes = _AllHeads(front, last, main.classifier), main.classifier.classes
        outputs = heads(main.x[: min(main.batch_size or _COMPARED, _COMPARED)]).to(
            context.clean_logits
        )
        expected = context.clean_logits[: len(outputs)].log_softmax(1)
        heads.is_branch_average = torch.allclose(outputs[:, :classes], expected, 1e-3, 1e-3)
        classifier = Classifier.of_logits(heads, outputs.shape[1], context.name)
        engine = Engine(classifier, main.x, main.options, _PASSES_PER_SAMPLE, main.batch_size)
        logits = engine.logits(context.region.inputs, context.samples).unflatten(1, (-1, classes))
        return Exits(context, engine, logits.shape[1], logits[:, MEAN])

    def mean_gaps(self, samples: Tensor, targets: Tensor, value: Tensor) -> Tensor:
        """A run's value on the mean as a gap, like those of `GapTracker`."""
        labels = self.context.labels[samples]
        lead = self.clean_means[samples, labels] - self.clean_means[samples, targets]
        return torch.where(lead > 0, -value / lead, 0)

    def objective(self, head: int) -> Objective:
        return _HeadMargin(self.context.objective(), self.heads, head)


@dataclass(frozen=True)
class _HeadMargin:
    """Ascends one head towards each row's target. Only the model's output decides success."""

    margin: Objective
    heads: int
    head: int

    def __call__(
        self, outputs: Tensor, samples: Tensor, labels: Tensor, targets: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        logits = outputs.unflatten(1, (self.heads, -1))
        value, grad_output, _ = self.margin(logits[:, self.head], samples, labels, targets)
        classes = logits.shape[2]
        padding = self.head * classes, (self.heads - 1 - self.head) * classes
        return (
            value,
            nn.functional.pad(grad_output, padding),
            self.margin(logits[:, 0], samples, labels)[2],
        )
