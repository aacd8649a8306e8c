"""The stages of an evaluation: our schedule, our attacks by name, and anyone's function."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, get_args

import torch
from torch import Tensor

from robustkernels.attacks import ATTACKS, AttackContext, jsma
from robustkernels.attacks.apgd import run_apgd
from robustkernels.attacks.autoattack import STANDARD_STAGES
from robustkernels.attacks.fab import run_fab
from robustkernels.attacks.pgd import run_pgd
from robustkernels.attacks.public import Kind
from robustkernels.attacks.square import run_square

Attack = str | Callable[..., Any]
Search = Callable[[AttackContext], object]

DEFAULT = "default"
NAMES = (DEFAULT, *ATTACKS)


class PlannedStage(NamedTuple):
    name: str
    kind: Kind
    run: Callable[[], object]


def _projected(context: AttackContext, steps: int = 10, **settings: Any) -> None:
    size = context.region.eps if steps == 1 else None
    context.verify(run_pgd(context, context.remaining(), steps, size, stop=True, **settings))


def _jsma_to_the_runner_up(model: Any, x: Tensor, y: Tensor, **threat: Any) -> Tensor:
    with torch.no_grad():
        others = model(x).scatter(1, y[:, None], -torch.inf)
    del threat["eps"], threat["norm"]
    return jsma(model, x, y if threat.pop("targeted", False) else others.argmax(1), **threat)


# These search the ball, within the evaluation's own context. The rest run as any function would.
SEARCHES: dict[str, Search] = {
    "fgsm": functools.partial(_projected, steps=1),
    "bim": _projected,
    "pgd": functools.partial(_projected, random_start=True),
    "mim": functools.partial(_projected, decay=1.0),
    "apgd": run_apgd,
    "fab": run_fab,
    "square": run_square,
}


def function_of(attack: Attack) -> Callable[..., Any]:
    if callable(attack):
        return attack
    return _jsma_to_the_runner_up if attack == "jsma" else ATTACKS[attack]


def standard_stages(context: AttackContext) -> list[PlannedStage]:
    stages = STANDARD_STAGES.items()
    return [
        PlannedStage(name, kind, functools.partial(run, context)) for name, (kind, run) in stages
    ]


def read_attacks(attacks: Attack | Sequence[Attack] | None) -> list[Attack]:
    if attacks is None:
        return [DEFAULT]
    listed = [attacks] if isinstance(attacks, str) or callable(attacks) else list(attacks)
    if not listed:
        raise ValueError("evaluate: attacks is empty; leave it out for the default")
    for attack in listed:
        if isinstance(attack, str) and attack not in NAMES:
            raise ValueError(
                f"evaluate: no attack is named {attack!r}; choose from {', '.join(NAMES)}"
            )
        if not isinstance(attack, str) and (isinstance(attack, type) or not callable(attack)):
            raise TypeError(f"evaluate: an attack is a name or a function, not {attack!r:.60}")
        if (kind := kind_of(attack)) not in get_args(Kind):
            raise ValueError(f"evaluate: an attack's kind is one of {get_args(Kind)}, not {kind!r}")
    return listed


def name_of(attack: Attack) -> str:
    return (
        attack
        if isinstance(attack, str)
        else _attribute(attack, "__name__", None) or type(attack).__name__
    )


def kind_of(attack: Attack) -> Kind:
    return _attribute(ATTACKS.get(attack) if isinstance(attack, str) else attack, "kind", "other")


def _attribute(attack: Any, name: str, default: Any) -> Any:
    while isinstance(attack, functools.partial) and not hasattr(attack, name):
        attack = attack.func
    return getattr(attack, name, default)


def with_distinct_names(
    stages: Iterable[PlannedStage], reserved: Sequence[str]
) -> Iterator[PlannedStage]:
    taken = set(reserved)
    for stage in stages:
        name, count = stage.name, 1
        while name in taken:
            name = f"{stage.name} ({(count := count + 1)})"
        taken.add(name)
        yield stage._replace(name=name)
