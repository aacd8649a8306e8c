"""The exits of a multi-exit model, as further losses to ascend.

An average of softmaxes has almost no gradient from an exit that is sure of its answer. The exits'
own logits do not saturate, so they lead where the output cannot.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import Model, unwrap_model
from robustkernels.attacks.engine import Engine
from robustkernels.attacks.search import Search
from robustkernels.ops.branch_average import branch_average

MEAN = 1  # Head 0 is the model's output, and the exits come after the mean of their logits.
_PASSES_PER_SAMPLE = 100


class _AllHeads(nn.Module):
    """Side by side in one row: the model's output, the mean of the exits' logits, and each exit."""

    def __init__(self, front: nn.Module, model: Any) -> None:
        super().__init__()
        self.front, self.model = front, model
        self.is_branch_average = True  # Then one pass gives all the heads.

    def forward(self, x: Tensor) -> Tensor:
        x = self.front(x)
        exits = self.model.branches(x)
        exits = exits if isinstance(exits, Tensor) else torch.stack(list(exits), 1)
        output = branch_average(exits) if self.is_branch_average else self.model(x)
        return torch.cat([output, exits.mean(1), exits.flatten(1)], dim=1)


@dataclass(frozen=True)
class Exits:
    search: Search
    engine: Engine
    heads: int
    clean_means: Tensor

    @staticmethod
    def of(model: Model, search: Search) -> "Exits | None":
        """None unless the model, or the last layer of a sequence, has `branches(x)`."""
        last, front = unwrap_model(model), nn.Sequential()
        while type(last) is nn.Sequential and len(last):
            front, last = front + last[:-1], unwrap_model(last[-1])
        if not callable(getattr(last, "branches", None)):
            return None
        heads, problem, classes = _AllHeads(front, last), search.problem, search.engine.classes
        outputs = heads(problem.result(problem.clean)[:8].clone()).to(search.clean_logits)
        expected = search.clean_logits[:8].log_softmax(1)
        heads.is_branch_average = torch.allclose(outputs[:, :classes], expected, 1e-3, 1e-3)
        engine = Engine(heads, problem, search.engine.options, _PASSES_PER_SAMPLE, training=False)
        logits = engine.logits(problem.clean).unflatten(1, (-1, classes))
        return Exits(search, engine, logits.shape[1], logits[:, MEAN])

    def mean_gaps(self, samples: Tensor, rivals: Tensor, value: Tensor) -> Tensor:
        """A run's value on the mean as a gap, like those of `Prospects`."""
        labels = self.search.labels[samples]
        lead = self.clean_means[samples, labels] - self.clean_means[samples, rivals]
        return torch.where(lead > 0, -value / lead, 0)

    def objective(
        self, outputs: Tensor, labels: Tensor, rivals: Tensor, heads: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Ascends each row's head towards its rival. Only the model's output decides success."""
        logits = outputs.unflatten(1, (self.heads, -1))
        chosen = heads.view(-1, 1, 1).expand(-1, 1, logits.shape[2])
        value, seed, _ = self.search.loss(logits.gather(1, chosen)[:, 0], labels, rivals=rivals)
        seeds = torch.zeros_like(logits).scatter_(1, chosen, seed[:, None])
        return value, seeds.flatten(1), self.search.loss(logits[:, 0], labels)[2]
