"""The models that the papers compare, and our controls."""

from dataclasses import dataclass, field
from typing import Any

from robustkernels.reproduction.budgets import Budget
from robustkernels.training import Recipe, named_recipe


@dataclass(frozen=True)
class Contender:
    name: str  # Also that of its folder.
    recipe_name: str
    changes: dict[str, Any] = field(default_factory=dict)
    teacher: "Contender | None" = None
    is_costly: bool = False

    def recipe(self, data: str, budget: Budget) -> Recipe:
        recipe = named_recipe(self.recipe_name, data, **self.changes)
        model = budget.resnet if budget.resnet and "resnet" in recipe.model else recipe.model
        epochs = (self.is_costly and budget.costly_epochs) or budget.epochs or recipe.epochs
        return Recipe(settings=recipe.given(), model=model, epochs=epochs)


B, F, D, F_D = (Contender(name, name) for name in ("b", "f", "d", "f+d"))
ADVT = Contender("advt+f+d", "advt+f+d", is_costly=True)
# The same adversarial training without exits, and without diversity. The paper runs neither.
_NO_EXITS = dict(method="standard", variant="B", loss=None, weights=None, clean_weight=1.0)
ADVT_B = Contender("advt+b", "advt+f+d", _NO_EXITS, is_costly=True)
ADVT_F = Contender("advt+f", "advt+f+d", dict(gamma=0.0, mu=0.0), is_costly=True)
# The loss as Wei et al. print it, with the entropy and the log-det added.
D_PRINTED, F_D_PRINTED = (
    Contender(f"{name}-printed", name, dict(gamma=-1.0, mu=-0.01)) for name in ("d", "f+d")
)


def _baseline(name: str, method: str, is_costly: bool = False, **changes: Any) -> Contender:
    """Another method on the model and the schedule of Dong and He."""
    return Contender(name, "ib", dict(method=method, beta=None) | changes, is_costly=is_costly)


PLAIN = _baseline("plain", "standard")
FAST_AT = _baseline("fast-at", "fast-at")
TRADES_6, TRADES_1 = (_baseline(f"trades-{b}", "trades", True, beta=float(b)) for b in (6, 1))
ADT = _baseline("adt", "adt", True)
FEATURE_SCATTER = _baseline("feature-scatter", "feature-scatter")
STUDENT = Contender("ib", "ib", teacher=PLAIN)
PLAIN_VGG = Contender("plain-vgg16", "ib-vgg16", PLAIN.changes, is_costly=True)
STUDENT_VGG = Contender("ib-vgg16", "ib-vgg16", teacher=PLAIN_VGG, is_costly=True)


def student(beta: float) -> Contender:
    return Contender(f"ib-beta-{beta:g}", "ib", dict(beta=float(beta)), teacher=PLAIN)
