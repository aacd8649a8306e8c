"""What makes a function one of `rk.attacks`: the shared keywords, and their documentation."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, Literal, TypedDict, TypeVar, cast

import torch
from torch import Tensor

from robustkernels._utils.modules import Model
from robustkernels._utils.torch_private import untraced
from robustkernels.attacks.threat import Bounds, Numbers
from robustkernels.engine.options import EngineOptions

Kind = Literal["one-step", "gradient", "black-box", "other"]
Function = TypeVar("Function", bound=Callable[..., Tensor])


class Shared(TypedDict, total=False):
    bounds: Bounds
    mask: Tensor | None
    scale: Numbers | None
    levels: int | None
    surrogate: Model | None
    generator: torch.Generator | None
    options: EngineOptions | None


_COUNTS, _MOST_COUNT = ("steps", "search_steps", "restarts", "queries"), 10**9
_ARGUMENTS = {
    "model": "any callable from a batch to class scores.",
    "x": "the batch, as a tensor or an array.",
    "y": "class indices. None takes the model's predictions.",
    "eps": "the radius, for all samples or for each.",
    "norm": '"linf", "l2", "l1", "l0" or "l0-pixels", in either case.',
    "steps": "the most steps in a run.",
    "step_size": "for all samples or for each; by default max(eps / 4, 2.5 eps / steps).",
    "stop_on_success": "ends a sample at its first adversarial iterate.",
    "loss": '"ce", "margin", "dlr", "kl", or a function of the logits and the labels.',
    "targeted": "whether ``y`` holds the classes to reach.",
    "search_steps": "the most rounds of the search for ``c``.",
    "c": "the hinge's weight in the first round; by default, an estimate for each sample.",
    "lr": "the learning rate.",
    "confidence": "the margin that a success needs.",
    "abort_early": "ends a sample's round, and its search, when they stop gaining.",
    "bounds": "None, or two sides: each None, a number, or one per channel or per feature.",
    "mask": "broadcasts to ``x``. Features where it is 0 do not change.",
    "scale": "broadcasts to one sample. Perturbations are measured after division by it.",
    "levels": "examples take only so many values between the bounds: 256 for 8-bit images.",
    "surrogate": "a model of the same classes, whose gradients stand in for the model's.",
    "generator": "the source of random numbers; by default, torch's global one.",
    "options": "how to run the model.",
}


def public_attack(kind: Kind) -> Callable[[Function], Function]:
    """Spells `**shared` out in the signature, and documents the usual arguments."""

    def decorate(attack: Function) -> Function:
        *own, _ = inspect.signature(attack).parameters.values()
        for name, annotation in Shared.__annotations__.items():
            default = (0, 1) if name == "bounds" else None
            keyword = inspect.Parameter.KEYWORD_ONLY
            own.append(inspect.Parameter(name, keyword, default=default, annotation=annotation))
        names = [parameter.name for parameter in own]

        @functools.wraps(attack)
        def call(*args: Any, **keywords: Any) -> Tensor:
            for name in keywords.keys() - names:
                raise TypeError(f"{attack.__name__}() got an unexpected keyword argument {name!r}")
            for name in keywords.keys() & _COUNTS:
                if isinstance(keywords[name], int) and keywords[name] > _MOST_COUNT:
                    raise ValueError(f"{attack.__name__}: {name} must be at most {_MOST_COUNT:,}")
            return attack(*args, **keywords)

        summary, _, special = inspect.cleandoc(attack.__doc__ or "").partition("\n\nArgs:\n")
        texts = _ARGUMENTS | dict(line.strip().split(": ", 1) for line in special.splitlines())
        lines = (f"    {name}: {texts.get(name, '')}" for name in names)
        call.__doc__ = "\n".join([summary, "", "Args:", *lines])
        vars(call).update(kind=kind, __signature__=inspect.Signature(own, return_annotation=Tensor))
        return cast(Function, untraced(call))

    return decorate
