"""What every training method offers."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from robustkernels.training.adversaries.adversary import DEFAULT_EPS, Attack, Radius, check_sizes
from robustkernels.training.methods.losses import CrossEntropy, Loss
from robustkernels.training.methods.passes import Function, in_one_pass
from robustkernels.training.methods.weight_perturbation import at_worst_weights

Self = TypeVar("Self", bound="Method")
Inputs = tuple[Tensor, ...]

_NAMED_IN_FULL = (bool, int, float, str, type(None))


class Method(ABC):
    """Takes a batch and does its updates. A new method defines ``objective``.

    In a loop of your own, where the model may be a DistributedDataParallel::

        method.prepare(model)
        model.train()
        for x, y in loader:
            method.step(model, optimizer, x, y)

    Args:
        attack: makes the adversarial batch; any ``attack(model, x, y)`` will do.
        loss: ``CrossEntropy()`` unless given.
        awp: the relative size of the adversarial weight perturbation; its authors take 0.005 to
            0.01. Above 0, each update costs twice the passes.
    """

    attack: Attack | None = None
    loss: Loss = CrossEntropy()
    awp: float = 0.0
    _compiled: Function | None = None

    def __init__(
        self, *, attack: Attack | None = None, loss: Loss | None = None, awp: float = 0.0
    ) -> None:
        name = type(self).__name__
        if attack is not None and (isinstance(attack, type) or not callable(attack)):
            raise TypeError(f"{name}: attack must be like PGD(eps=8 / 255), not {attack!r}")
        if loss is not None and (isinstance(loss, type) or not hasattr(loss, "outputs")):
            raise TypeError(
                f"{name}: loss must be like CrossEntropy() or Diversity(), not {loss!r}"
            )
        check_sizes(self, awp=awp)
        self.attack, self.loss, self.awp = attack, CrossEntropy() if loss is None else loss, awp

    def prepare(self, model: nn.Module) -> None:  # noqa: B027 (most methods need nothing)
        """Get ready to train ``model``, once it is on its device."""

    def updates(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Inputs]:
        """The arguments of ``objective`` for each update: ``x``, ``y`` and any ``x_adv``."""
        yield (x, y) if self.attack is None else (x, y, self.attack(model, x, y))

    @abstractmethod
    def objective(self, model: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
        """What one update minimises. It may call the model any number of times."""

    def losses(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        """One loss for each update that the batch calls for.

        Each is computed only when asked for, so it sees the updates made before it. Loop over
        this in place of ``step`` to scale or clip gradients.
        """
        if y.is_floating_point() or y.shape != x.shape[:1]:
            raise TypeError(
                f"{type(self).__name__}: labels must be one class index for each image, not soft "
                f"labels; got {y.dtype} of shape {list(y.shape)} for {len(x)} images"
            )
        objective = self._compiled or self.objective
        if self.awp:
            objective = partial(at_worst_weights, objective, self.awp)
        for inputs in self.updates(model, x, y.long()):
            yield in_one_pass(objective, model, *inputs)
            torch.clear_autocast_cache()  # It would hold the weights from before the update.

    def step(self, model: nn.Module, optimizer: Optimizer, x: Tensor, y: Tensor) -> Tensor:
        """Do the batch's updates. Returns their mean loss, detached and still on the device."""
        values = []
        for loss in self.losses(model, x, y):
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            values.append(loss.detach())
        return torch.stack(values).mean()

    def against(self: Self, attack: Attack) -> Self:
        """A copy that trains against another attack."""
        other = copy.copy(self)
        other.attack = attack
        return other

    def compiled(self: Self, **options: Any) -> Self:
        """A copy whose ``objective`` runs under ``torch.compile`` with these options."""
        other = copy.copy(self)
        other._compiled = torch.compile(self.objective, **options)
        return other

    def __repr__(self) -> str:
        """The same in every process, so that a resumed run can check its method."""
        settings = (f"{k}={named(v)}" for k, v in vars(self).items() if not k.startswith("_"))
        return f"{type(self).__name__}({', '.join(settings)})"


def named(setting: object) -> str:
    """Its value if that is plain data, and else its class: never an address."""
    if isinstance(setting, _NAMED_IN_FULL) or hasattr(setting, "__dataclass_fields__"):
        return repr(setting)
    return type(setting).__name__


def chosen_attack(
    method: Method,
    given: Attack | None,
    own: Callable[..., Attack],
    eps: Radius | None,
    settings: dict[str, Any],
) -> Attack:
    """The caller's attack, or else the method's own with these settings."""
    if given is None:
        return own(DEFAULT_EPS if eps is None else eps, **settings)
    if unused := [*(() if eps is None else ["eps"]), *settings]:
        raise ValueError(
            f"{type(method).__name__}: with attack=, set {', '.join(unused)} on that attack"
        )
    return given
