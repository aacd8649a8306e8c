"""A model, a method and a schedule, as plain settings."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from torch import nn

from robustkernels.models import build_named
from robustkernels.training.adversaries.adversary import DEFAULT_EPS
from robustkernels.training.adversaries.distributional import Distributional
from robustkernels.training.adversaries.projected import PGD, FastStep
from robustkernels.training.adversaries.scatter import Scatter
from robustkernels.training.methods import classification
from robustkernels.training.methods.information_bottleneck import InformationBottleneck
from robustkernels.training.methods.losses import CrossEntropy, Diversity
from robustkernels.training.methods.method import Method
from robustkernels.training.methods.trades import TRADES
from robustkernels.training.schedules import OPTIMIZERS

METHODS: dict[str, Callable[..., Method]] = {
    "standard": classification.Standard,
    "ensemble-diversity": classification.EnsembleDiversity,
    "adp": classification.ADP,
    "ib": InformationBottleneck,
    "fast-at": classification.FastAT,
    "pgd-at": classification.PGDAT,
    "trades": TRADES,
    "adt": classification.ADT,
    "feature-scatter": classification.FeatureScatter,
}
ATTACKS = {"pgd": PGD, "fast": FastStep, "distributional": Distributional, "scatter": Scatter}
LOSSES = {"cross-entropy": CrossEntropy, "diversity": Diversity}
_CHOICES: dict[str, Collection[str]] = dict(
    method=METHODS, attack=ATTACKS, loss=LOSSES, optimizer=OPTIMIZERS
)

_ADP_MEMBERS = 3


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """``None`` leaves a setting to the method. docs/recipes.md describes each."""

    model: str = "preact-resnet18"
    variant: str | None = None
    members: int | None = None

    method: str = "pgd-at"
    beta: float | None = None
    temperature: float | None = None
    from_teacher: bool | None = None
    teacher_epochs: int | None = None
    clean_weight: float | None = None
    awp: float = 0.0

    attack: str | None = None
    eps: float = DEFAULT_EPS
    least_eps: float | None = None
    eps_ramp: float = 0.0
    norm: str | None = None
    steps: int | None = None
    step_size: float | None = None

    loss: str | None = None
    smoothing: float | None = None
    weights: Sequence[float] | None = None
    gamma: float | None = None
    mu: float | None = None

    epochs: int = 110
    batch_size: int = 128
    optimizer: str = "adam"
    lr: float = 1e-3
    weight_decay: float = 0.0
    schedule: str | Sequence[float] = "cosine"
    ema: float = 0.0
    shift: int = 0
    flip: bool = False

    def __post_init__(self) -> None:
        for name, known in _CHOICES.items():
            if (value := getattr(self, name)) is not None and value not in known:
                raise ValueError(f"no {name} is named {value!r}; choose from {', '.join(known)}")
        self.make_method(nn.Identity())  # Refuses a bad setting before anything is trained.

    @property
    def is_adversarial(self) -> bool:
        return self._as_published().attack is not None or self.attack is not None

    def make_model(self, image_shape: Sequence[int], num_classes: int) -> nn.Module:
        """With exits or members if the loss needs them."""
        members = self.members or (_ADP_MEMBERS if self.method == "adp" and not self.variant else 1)
        needs_exits = isinstance(self._loss(), Diversity) and members == 1
        variant = self.variant or ("F+D" if needs_exits else "B")
        if needs_exits and variant == "B":
            raise ValueError("the diversity loss needs variant F, D or F+D, or several members")
        return build_named(self.model, image_shape, num_classes, variant=variant, members=members)

    def make_method(self, teacher: nn.Module | None = None) -> Method:
        parts = dict(attack=self._attack(), loss=self._loss(), awp=self.awp)
        own = ("beta", "temperature", "from_teacher", "teacher_epochs", "clean_weight")
        owner = f"the method {self.method}"
        if self.method == "ib":
            if teacher is None:
                raise ValueError("the method ib needs a teacher")
            settings = self._given(own, own[:4], owner)
            settings.pop("teacher_epochs", None)
            return METHODS["ib"](teacher, **parts, **settings)
        if self.method == "trades":
            return METHODS["trades"](**parts, **self._given(own, ["beta"], owner))
        published: Any = self._as_published()
        settings = self._given(own, ["clean_weight"] if parts["attack"] else [], owner)
        return METHODS["standard"](**parts, **{"clean_weight": published.clean_weight} | settings)

    def _as_published(self) -> Method:
        return METHODS[self.method](*([nn.Identity()] if self.method == "ib" else []))

    def _attack(self) -> Any:
        attack: Any = self._as_published().attack
        if self.attack is not None and type(attack) is not ATTACKS[self.attack]:
            attack = ATTACKS[self.attack](self.eps)
        if attack is None:
            self._given(
                ("least_eps", "norm", "steps", "step_size"), [], "training without an attack"
            )
            return None
        eps = self.eps if self.least_eps is None else (self.least_eps, self.eps)
        return self._adjusted(replace(attack, eps=eps), ("norm", "steps", "step_size"), "attack")

    def _loss(self) -> Any:
        loss = self._as_published().loss
        if self.loss is not None and type(loss) is not LOSSES[self.loss]:
            loss = LOSSES[self.loss]()
        return self._adjusted(loss, ("smoothing", "weights", "gamma", "mu"), "loss")

    def _adjusted(self, part: Any, names: Sequence[str], kind: str) -> Any:
        known = [field.name for field in fields(part)]
        return replace(part, **self._given(names, known, f"the {kind} {type(part).__name__}"))

    def _given(self, names: Sequence[str], allowed: Collection[str], owner: str) -> dict[str, Any]:
        values = {name: value for name in names if (value := getattr(self, name)) is not None}
        if unused := [name for name in values if name not in allowed]:
            raise ValueError(f"{owner} has no use for {', '.join(unused)}")
        return {name: tuple(v) if isinstance(v, list) else v for name, v in values.items()}
