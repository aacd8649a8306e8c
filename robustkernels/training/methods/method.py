"""What every training method offers, and the registry of methods."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import MISSING, dataclass, field, fields, is_dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from robustkernels._utils.checks import check_sizes
from robustkernels._utils.settings import keywords_of
from robustkernels.data import as_batch
from robustkernels.engine.trained_convolutions import winograd_convolutions
from robustkernels.training.adversaries.adversary import Attack
from robustkernels.training.methods.losses import CrossEntropy, Loss, TorchLoss, as_loss
from robustkernels.training.methods.passes import (
    Function,
    in_one_pass,
    logits_model,
    parallel_wrapper,
)
from robustkernels.training.methods.weight_perturbation import at_worst_weights

Self = TypeVar("Self", bound="Method")
Inputs = tuple[Tensor, ...]

METHODS: dict[str, type["Method"]] = {}


@dataclass(init=False, eq=False, kw_only=True)
class Method(ABC):
    """Takes a batch and does its updates. A new method defines ``objective``.

    A subclass's dataclass fields are its settings, and those with ``init=False`` are its state.
    ``class Mine(Method, name="mine")`` registers it for recipes. See docs/extending.md.

    Args:
        attack: makes the adversarial batch; any ``attack(model, x, y)`` will do.
        loss: ``CrossEntropy()``, ``Diversity()``, or any torch loss of logits and labels.
        awp: the relative size of the adversarial weight perturbation, such as 0.005.
        values: ``eps``, after any fields that may be given by position.
        settings: the fields. Other keywords, such as ``eps``, go to the default attack or loss.
    """

    attack: Attack | None = None
    loss: Loss = CrossEntropy()  # noqa: RUF009 (it is frozen)
    awp: float = 0.0
    _compiled: Function | None = field(default=None, init=False, repr=False)
    _original: "Method | None" = field(default=None, init=False, repr=False)

    def __init_subclass__(cls, name: str | None = None) -> None:
        super().__init_subclass__()
        cls.__init__ = cls.__init__  # type: ignore[method-assign]  # So that @dataclass keeps it.
        if name is not None:
            if METHODS.get(name, cls).__qualname__ != cls.__qualname__:
                raise ValueError(f"{METHODS[name].__name__} is registered as {name!r} already")
            METHODS[name] = cls

    def __init__(self, *values: Any, **settings: Any) -> None:
        owner, declared = type(self).__name__, fields(self)
        places = [*(f.name for f in declared if f.init and not f.kw_only), "eps"]
        if len(values) > len(places) or set(places[: len(values)]) & set(settings):
            raise TypeError(f"{owner} takes {', '.join(places)} by position, and each only once")
        settings = dict(zip(places, values, strict=False)) | settings
        optional = ("attack", "loss", "eps")
        given = {k: v for k, v in settings.items() if v is not None or k not in optional}
        rest = dict(given)
        for f in declared:
            value = getattr(type(self), f.name, MISSING)
            value = value if f.default_factory is MISSING else f.default_factory()
            value = rest.pop(f.name, value) if f.init else value
            if value is not MISSING:
                setattr(self, f.name, value)
            elif f.init:
                raise TypeError(f"{owner} needs {f.name}")
        for name in ("attack", "loss"):
            part, used = adjusted(getattr(self, name), rest)
            if used and name in given:
                raise ValueError(f"{owner}: with {name}=, set {', '.join(used)} on that {name}")
            setattr(self, name, part)
        if rest:
            raise TypeError(f"{owner} has no use for {', '.join(rest)}")
        if isinstance(self.attack, type) or not (self.attack is None or callable(self.attack)):
            raise TypeError(f"{owner}: attack must be like PGD(eps=8 / 255), not {self.attack!r}")
        self.loss = as_loss(self.loss, owner)
        check_sizes(owner, awp=self.awp)
        self.__post_init__()

    def __post_init__(self) -> None:  # noqa: B027 (most methods need nothing)
        """Check the settings."""

    def prepare(self, model: nn.Module) -> None:  # noqa: B027
        """Get ready to train.

        Args:
            model: what will be trained, on its device.
        """

    def updates(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Inputs]:
        """The arguments of ``objective`` for each update: ``x``, ``y`` and any ``x_adv``.

        Args:
            model: what is trained.
            x: the batch.
            y: its labels.
        """
        yield (x, y) if self.attack is None else (x, y, self.attack(model, x, y))

    @abstractmethod
    def objective(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """What one update minimises.

        Args:
            model: gives logits, and may be called any number of times.
            args: what ``updates`` gave.
            kwargs: unused.
        """

    def losses(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        """One loss for each update. Loop over this in place of ``step`` to clip gradients.

        Each is computed only when asked for, so it sees the updates made before it.

        Args:
            model: what is trained. It may be a DistributedDataParallel.
            x: the batch.
            y: its labels.
        """
        objective = self._compiled or self.objective
        if self.awp:
            objective = partial(at_worst_weights, objective, self.awp)
        x, y = as_batch((x, y))
        if isinstance(self.loss, TorchLoss):
            self.loss.follow(x)
        wrapper = parallel_wrapper(model)
        model = logits_model(model if wrapper is None else wrapper.module, x)
        for inputs in self.updates(model, x, y):
            with nullcontext() if self._compiled else winograd_convolutions(model, x):
                loss = in_one_pass(objective, model, wrapper, *inputs)
            yield loss
            torch.clear_autocast_cache()  # It would hold the weights from before the update.

    def step(self, model: nn.Module, optimizer: Optimizer, x: Tensor, y: Tensor) -> Tensor:
        """Do the batch's updates. Returns their mean loss, detached and still on the device.

        Args:
            model: what is trained. It may be a DistributedDataParallel.
            optimizer: of its weights.
            x: the batch.
            y: its labels.
        """
        values = []
        for loss in self.losses(model, x, y):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            values.append(loss.detach())
        return torch.stack(values).mean()

    def state_dict(self) -> dict[str, Any]:
        """What a checkpoint keeps: the fields with ``init=False``, and a loss's own weights."""
        names = [f.name for f in fields(self) if not f.init and not f.name.startswith("_")]
        state = {name: getattr(self, name) for name in (*names, "loss") if hasattr(self, name)}
        if not hasattr(self.loss, "state_dict"):
            del state["loss"]
        return {k: v.state_dict() if hasattr(v, "state_dict") else v for k, v in state.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a checkpoint. ``fit`` calls it after ``prepare``.

        Args:
            state: what ``state_dict`` gave.
        """
        for name, value in state.items():
            held: Any = getattr(self, name, None)
            if hasattr(held, "load_state_dict"):
                held.load_state_dict(value)
            else:
                setattr(self, name, value)

    def against(self: Self, attack: Attack) -> Self:
        """A copy that trains against another attack. Its changes of state reach this method.

        Args:
            attack: any ``attack(model, x, y)``.
        """
        other = copy.copy(self)
        vars(other).update(attack=attack, _original=self)
        return other

    def compiled(self: Self, **options: Any) -> Self:
        """A copy whose ``objective`` runs under ``torch.compile``.

        Args:
            options: those of ``torch.compile``.
        """
        other = copy.copy(self)
        vars(other).update(_compiled=torch.compile(other.objective, **options), _original=self)
        return other

    def __setattr__(self, name: str, value: object) -> None:
        super().__setattr__(name, value)
        if self._original is not None and not any(f.init for f in fields(self) if f.name == name):
            setattr(self._original, name, value)


def adjusted(part: Any, settings: dict[str, Any]) -> tuple[Any, list[str]]:
    """An attack or a loss with those `settings` that are its fields, and their names.

    They are taken out of `settings`.
    """
    known = keywords_of(type(part)) if is_dataclass(part) else ()
    own = {name: settings.pop(name) for name in list(settings) if name in known}
    own = {name: tuple(value) if isinstance(value, list) else value for name, value in own.items()}
    return replace(part, **own) if own else part, list(own)
