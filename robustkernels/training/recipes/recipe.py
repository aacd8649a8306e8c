"""A model, a method and a schedule, as plain settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from typing import Any

from torch import nn

from robustkernels._utils.checks import check_counts, check_sizes
from robustkernels._utils.identity import identity_of
from robustkernels._utils.imports import import_named, is_import_name
from robustkernels._utils.settings import keywords_of, setting, settings_of
from robustkernels.data import Augment
from robustkernels.models import build_named, named
from robustkernels.training.adversaries.adversary import DEFAULT_EPS
from robustkernels.training.adversaries.distributional import Distributional
from robustkernels.training.adversaries.projected import PGD, FastStep
from robustkernels.training.adversaries.scatter import Scatter
from robustkernels.training.loop.options import FitOptions
from robustkernels.training.methods.classification import ADP
from robustkernels.training.methods.losses import CrossEntropy, Diversity, as_loss
from robustkernels.training.methods.method import METHODS, Method, adjusted
from robustkernels.training.schedules import OPTIMIZERS

ATTACKS = {"pgd": PGD, "fast": FastStep, "distributional": Distributional, "scatter": Scatter}
LOSSES = {"cross-entropy": CrossEntropy, "diversity": Diversity}

_UNLESS_GIVEN = dict(epochs=110, batch_size=128, lr=1e-3, schedule="cosine")
_ADP_MEMBERS = 3
_MOST_STEPS = 100_000


@dataclass(init=False, kw_only=True)
class Recipe:
    """All that makes a run. ``None`` leaves a setting to the method.

    Args:
        model: small-cnn, resnet32, resnet18, preact-resnet18, wrn-28-10, vgg16, another size, or
            module:function.
        variant: the backbone alone, or with exits.
        members: train an ensemble of this many networks.
        method: a registered method, or module:Class.
        attack: replaces the method's attack, or gives it one.
        eps: the attack's radius, such as 8/255.
        least_eps: each image draws its radius from this to ``eps``.
        loss: replaces the method's classification loss. It may be module:function.
        teacher_epochs: of a teacher that is trained first; by default as many as ``epochs``.
        optimizer: sgd has a momentum of 0.9.
        weight_decay: on all weights.
        settings: any setting of the method, its attack, its loss, ``Augment`` or ``rk.fit``.
    """

    model: str = "preact-resnet18"
    variant: str | None = setting(None, choices=named.VARIANTS)
    members: int | None = None
    method: str = setting("pgd-at", choices=METHODS)
    attack: str | None = setting(None, choices=ATTACKS)
    eps: float = DEFAULT_EPS
    least_eps: float | None = None
    loss: str | None = setting(None, choices=LOSSES)
    teacher_epochs: int | None = None
    optimizer: str = setting("adam", choices=OPTIMIZERS)
    weight_decay: float = 0.0
    settings: dict[str, Any] = field(default_factory=dict)

    def __init__(self, *, settings: Mapping[str, Any] | None = None, **given: Any) -> None:
        given = {k: v for k, v in {**(settings or {}), **given}.items() if v is not None}
        vars(self).update({f.name: given.pop(f.name) for f in fields(self) if f.name in given})
        if isinstance(given.get("norm"), str):
            given["norm"] = given["norm"].lower()
        self.settings = _UNLESS_GIVEN | given
        find("optimizer", self.optimizer, OPTIMIZERS)
        check_sizes("recipe", weight_decay=self.weight_decay)
        if self.teacher_epochs is not None:
            check_counts("recipe", 1, teacher_epochs=self.teacher_epochs)
        self.make_method(nn.Identity())  # Refuses a bad setting before anything is trained.

    def __getattr__(self, name: str) -> Any:
        """Any other setting, as it takes effect."""
        if name.startswith("_") or name == "settings" or name not in (found := self.in_effect()):
            raise AttributeError(f"the recipe has no setting {name!r}")
        return found[name]

    @property
    def is_adversarial(self) -> bool:
        return self.make_method(nn.Identity()).attack is not None

    @property
    def needs_teacher(self) -> bool:
        return "teacher" in keywords_of(method_class(self.method))

    def given(self) -> dict[str, Any]:
        """The keywords that make this recipe again."""
        own = {f.name: getattr(self, f.name) for f in fields(self) if f.name != "settings"}
        return {name: value for name, value in own.items() if value is not None} | self.settings

    def in_effect(self) -> dict[str, Any]:
        """Every setting, with the defaults of those that were not given."""
        method = self.make_method(nn.Identity())
        parts = [Augment(), *filter(is_dataclass, (method.loss, method.attack)), method]
        held = {n: getattr(part, n, None) for part in parts for n in settings_of(type(part))}
        for_fit = {name: keywords_of(FitOptions)[name] for name in settings_of(FitOptions)}
        return for_fit | held | self.given()

    def identity(self) -> dict[str, Any]:
        """The settings that a resumed run must share, as JSON."""
        free = {f.name for f in fields(FitOptions) if not f.compare}
        found = {f.name: None for f in fields(self)} | self.in_effect()
        return {name: identity_of(value) for name, value in found.items() if name not in free}

    def settings_for(self, owner: type) -> dict[str, Any]:
        """Those that were given for one class.

        Args:
            owner: such as ``Augment``.
        """
        return {name: value for name, value in self.settings.items() if name in keywords_of(owner)}

    def make_model(self, image_shape: Sequence[int], num_classes: int) -> nn.Module:
        """With exits or members if the loss needs them.

        Args:
            image_shape: ``(C, H, W)``.
            num_classes: of the data.
        """
        method = self.make_method(nn.Identity())
        is_ensemble = isinstance(method, ADP) and not self.variant
        members = (_ADP_MEMBERS if is_ensemble else 1) if self.members is None else self.members
        needs_exits = isinstance(method.loss, Diversity) and members == 1
        variant = self.variant or ("F+D" if needs_exits else "B")
        if needs_exits and variant == "B":
            raise ValueError("the diversity loss needs variant F, D or F+D, or several members")
        return build_named(self.model, image_shape, num_classes, variant=variant, members=members)

    def make_method(self, teacher: nn.Module | None = None) -> Method:
        """An instance of the class that ``method`` names.

        Args:
            teacher: for a method that takes one.
        """
        kind = method_class(self.method)
        keywords, elsewhere = keywords_of(kind), {*keywords_of(Augment), *keywords_of(FitOptions)}
        rest = {name: value for name, value in self.settings.items() if name not in elsewhere}
        own = {name: rest.pop(name) for name in list(rest) if name in keywords}
        eps = self.eps if self.least_eps is None else (self.least_eps, self.eps)
        own |= {k: v for k, v in dict(eps=eps, teacher=teacher).items() if k in keywords}
        if "teacher" in own and teacher is None:
            raise ValueError(f"the method {self.method} needs a teacher")
        try:
            method = kind(**own)
        except TypeError as error:
            raise ValueError(f"the method {self.method}: {error}") from error
        attack, loss = method.attack, method.loss
        if self.attack and type(attack) is not (wanted := find("attack", self.attack, ATTACKS)):
            attack = wanted(eps)
        if self.loss and type(loss) is not (wanted := find("loss", self.loss, LOSSES)):
            loss = as_loss(wanted() if isinstance(wanted, type) else wanted, self.loss)
        method.attack = adjusted(adjusted(attack, {"eps": eps})[0], rest)[0]
        for name, count in self.settings.items():
            if isinstance(count, int) and count > _MOST_STEPS and hasattr(attack, name):
                raise ValueError(f"the attack's {name} is at most {_MOST_STEPS:,}, not {count:,}")
        method.loss = adjusted(loss, rest)[0]
        ignored = {
            "least_eps": attack is None and self.least_eps is not None,
            "clean_weight": attack is None and "clean_weight" in own,
            "teacher_epochs": self.teacher_epochs is not None and "teacher" not in keywords,
        }
        if names := [*rest, *(name for name, is_ignored in ignored.items() if is_ignored)]:
            against = "without an attack" if attack is None else f"against {type(attack).__name__}"
            raise ValueError(
                f"the method {self.method}, with {type(loss).__name__} and {against}, "
                f"has no use for {', '.join(names)}"
            )
        return method


def method_class(name: str) -> type[Method]:
    kind = find("method", name, METHODS)
    if not (isinstance(kind, type) and issubclass(kind, Method)):
        raise ValueError(f"{name} is not a subclass of rk.training.Method")
    return kind


def find(kind: str, name: str, known: Mapping[str, Any]) -> Any:
    if name not in known and not (kind in ("method", "loss") and is_import_name(name)):
        raise ValueError(f"no {kind} is named {name!r}; choose from {', '.join(known)}")
    return known[name] if name in known else import_named(name)
