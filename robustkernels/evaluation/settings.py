"""What an evaluation was asked to do."""

import dataclasses
import math
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch

from robustkernels.attacks.engine import EngineOptions
from robustkernels.attacks.problem import Bounds, Budget

# The schedule's number goes up whenever a change to it can move a figure.
PROTOCOLS = {"schedule": "robustkernels schedule 1", "autoattack": "AutoAttack (standard)"}


@dataclass(frozen=True)
class Settings:
    protocol: str
    radii: list[float]  # From the largest down, the order in which they are attacked.
    norm: str
    bounds: Bounds
    seed: int
    batch_size: int
    keep_examples: float  # How many, from the first sample on.
    options: EngineOptions

    def __post_init__(self) -> None:
        if self.protocol not in PROTOCOLS:
            raise ValueError(
                f"evaluate: protocol must be one of {tuple(PROTOCOLS)}, not {self.protocol!r}"
            )
        for name, least in (("seed", 0), ("batch_size", 1)):
            value = getattr(self, name)
            if not isinstance(value, Integral) or int(value) < least:
                raise ValueError(f"evaluate: {name} must be an integer >= {least}, not {value!r}")
        if not self.options.eval_mode:
            raise ValueError("evaluate: the model always runs in eval mode; leave eval_mode on")

    def record(self) -> dict[str, Any]:
        """All that can change a result, as JSON."""
        engine = dataclasses.asdict(self.options)
        return {
            "protocol": PROTOCOLS[self.protocol],
            "eps": sorted(self.radii),
            "norm": self.norm,
            "bounds": None if self.bounds is None else [_listed(side) for side in self.bounds],
            "seed": int(self.seed),
            "batch_size": int(self.batch_size),
            "engine": engine | {"precision": engine["precision"] and str(engine["precision"])},
        }


def read_radii(eps: Budget) -> list[float]:
    try:
        radii = torch.as_tensor(eps, dtype=torch.float64).flatten().tolist()
    except (TypeError, ValueError) as error:
        raise TypeError(f"evaluate: eps must be a number or a list of them, not {eps!r}") from error
    if not radii or not all(0 <= radius < math.inf for radius in radii):
        raise ValueError(f"evaluate: eps must be one or more finite numbers >= 0, not {eps!r}")
    return sorted(set(radii), reverse=True)


def read_example_count(keep_examples: bool | int) -> float:
    if not isinstance(keep_examples, Integral) or keep_examples < 0:
        raise ValueError(
            f"evaluate: keep_examples must be a bool or a count, not {keep_examples!r}"
        )
    return math.inf if keep_examples is True else int(keep_examples)


def _listed(side: Any) -> Any:
    """JSON has no infinity, so an open side is null."""
    if isinstance(side, list):
        return [_listed(value) for value in side]
    if isinstance(side, float):
        return side if math.isfinite(side) else None
    return _listed(torch.as_tensor(side, dtype=torch.float64).tolist())
