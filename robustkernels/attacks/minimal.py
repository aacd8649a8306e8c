"""What the minimal-norm attacks share: when they have succeeded, and the proof that they have."""

from collections.abc import Sequence

from torch import Tensor

from robustkernels.attacks.engine import Engine
from robustkernels.attacks.working_set import WorkingSet
from robustkernels.ops.attack_loss import attack_loss

# A perturbation that rounding left short of the boundary is lengthened by these factors in turn.
_STRETCHES = (1.0, 1.002, 1.02, 1.1, 1.5)


class Goal:
    """A margin of `confidence`, plus a slack that rounding in another batch cannot undo."""

    def __init__(self, engine: Engine, targeted: bool, confidence: float = 0.0) -> None:
        self.engine, self.problem = engine, engine.problem
        self.targeted, self.confidence = targeted, confidence
        logits = engine.exact_logits(self.problem.clean)
        self.labels = engine.labels(targeted, logits)
        self.slack = engine.tolerance * logits.nan_to_num(0, 0, 0).abs().amax(1)
        self.is_met_already = self.margin(logits, self.labels, confidence)[2]

    def margin(
        self, logits: Tensor, labels: Tensor, needed: float | Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        return attack_loss(logits, labels, targeted=self.targeted, confidence=needed)

    def working_set(self, **state: Tensor | None) -> WorkingSet:
        """The samples whose clean input does not meet the goal."""
        batch = self.engine.working_set(
            clean=self.problem.clean,
            mask=self.problem.mask,
            labels=self.labels,
            needed=self.confidence + self.slack,
            **state,
        )
        batch.finish(self.is_met_already)
        return batch

    def confirmed(self, found: Tensor, stretches: Sequence[float] = _STRETCHES) -> Tensor:
        """The rows of `found` that fool the caller's own model, and the clean input elsewhere."""
        problem = self.problem
        result = problem.clean.to(problem.dtype, copy=True)
        batch = self.engine.working_set(
            found=found,
            clean=problem.clean,
            labels=self.labels,
            needed=self.confidence + self.slack / 4,
        )
        batch.finish((found == problem.clean).all(1))
        for stretch in stretches:
            if not batch.shrink(now=True):
                break
            moved = batch.found + (stretch - 1) * (batch.found - batch.clean)
            nearest = moved.to(problem.dtype).to(moved.dtype)
            candidate = problem.representable(problem.clip(nearest), batch.clean)
            logits = self.engine.own_logits(candidate.to(found.dtype))
            batch.finish(self.margin(logits, batch.labels, batch.needed)[2], (result, candidate))
        return result.view(problem.shape)
