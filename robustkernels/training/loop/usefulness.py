"""Tells a useful classifier from one that gives nearly every image the same class."""

import math
from typing import NamedTuple

import torch

from robustkernels._utils.distributed import Ranks
from robustkernels.evaluation.accuracy import Predictions

# A useful model's balanced accuracy is at least this multiple of chance.
_USEFUL = 1.2
_VARIED, _NEARLY_CONSTANT = 0.75, 0.25
_STANDARD_ERRORS = 1.5
_SURELY_USEFUL = 0.9


class Skill(NamedTuple):
    """Balanced accuracy is the mean over the classes, so a constant answer scores `chance`."""

    balanced_accuracy: float = 1.0
    chance: float = 0.0
    standard_error: float = 0.0  # Of a random guess's balanced accuracy.
    # The answers that are not the commonest answer, as a fraction of those that should not be.
    variety: float = 1.0

    @property
    def discount(self) -> float:
        """A factor for its scores: a nearly constant answer is robust, and of little use."""
        return min(1.0, self.variety / _VARIED)

    @property
    def grade(self) -> int:
        """0 for no better than a constant answer, 1 for hardly better, and 2 for useful."""
        return sum(self.balanced_accuracy > factor * self.chance for factor in (1 + 1e-9, _USEFUL))

    @property
    def is_useless(self) -> bool:
        by_luck = min(self.chance + _STANDARD_ERRORS * self.standard_error, _SURELY_USEFUL)
        return self.grade < 2 or self.balanced_accuracy < by_luck or self.variety < _NEARLY_CONSTANT


def skill_of(found: Predictions, ranks: Ranks) -> Skill:
    """From every rank's clean predictions."""
    labels, answers = torch.cat(ranks.gather(torch.stack([found.labels, found.clean])), 1)
    classes, counts = labels.unique(return_counts=True)
    if len(classes) < 2:
        return Skill()
    hits = labels[labels == answers].bincount(minlength=int(classes.max()) + 1)[classes]
    chance, commonest = 1 / len(classes), answers.mode().values
    spread = math.sqrt(chance * (1 - chance) * float(counts.reciprocal().sum()))
    variety = int((answers != commonest).sum()) / int((labels != commonest).sum())
    return Skill(float((hits / counts.double()).mean()), chance, chance * spread, variety)
