"""What an evaluation was asked to do."""

import dataclasses
import math
from dataclasses import dataclass
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from robustkernels._utils.checks import check_choice, check_counts
from robustkernels._utils.identity import identity_of
from robustkernels.attacks import EngineOptions, ThreatModel
from robustkernels.attacks.norms import DENSE_NORMS
from robustkernels.attacks.threat import PER_FEATURE, Numbers
from robustkernels.data import as_labels
from robustkernels.evaluation.stages import DEFAULT, Attack, name_of

# The schedule's number goes up whenever a change to it can move a figure.
PROTOCOLS = {"schedule": "robustkernels schedule 2", "autoattack": "AutoAttack (standard)"}
_MINIMAL_NORM = ("fab", "deepfool", "carlini_wagner", "ead", "jsma", "fmn", "sigma_zero")
_ONLY_IN = dict.fromkeys(["autoattack", "fab", "deepfool"], DENSE_NORMS) | {
    "sigma_zero": ("l0", "l0-pixels")
}


@dataclass(frozen=True, kw_only=True)
class Settings:
    protocol: str
    attacks: list[Attack]
    eps: Numbers | str
    target: Any
    has_surrogate: bool
    threat: ThreatModel
    seed: int
    batch_size: int
    keep_examples: bool | int
    options: EngineOptions

    def __post_init__(self) -> None:
        check_choice("evaluate", "protocol", self.protocol, PROTOCOLS)
        check_counts("evaluate", 0, seed=self.seed, keep_examples=self.keep_examples)
        check_counts("evaluate", 1, batch_size=self.batch_size)
        if not self.options.eval_mode:
            raise ValueError("evaluate: the model always runs in eval mode; leave eval_mode on")
        if self.protocol != "schedule" and DEFAULT not in self.attacks:
            raise ValueError(
                f'evaluate: protocol says what "{DEFAULT}" is, which attacks leaves out'
            )
        for name in ("autoattack", "deepfool") if self.target is not None else ():
            if name in (self.protocol, *self.attacks):
                raise ValueError(f"evaluate: {name} is untargeted, so it takes no target")
        self._check_norm()
        if not self.is_minimal:
            self._check_radii()

    def _check_norm(self) -> None:
        norm, names = self.threat.norm, [self.protocol, *self.attacks]
        for name in (name for name in names if isinstance(name, str)):
            if norm not in _ONLY_IN.get(name, (norm,)):
                raise ValueError(
                    f"evaluate: {name} runs only in {' and '.join(_ONLY_IN[name])}, not in {norm}. "
                    "The default schedule runs in every norm"
                )

    def _check_radii(self) -> None:
        try:
            given = torch.as_tensor(self.eps, dtype=torch.float64)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"evaluate: eps must be a number, a list of them or 'minimal', not {self.eps!r}"
            ) from error
        if given.dim() > 1 and given.numel() > 1:
            raise ValueError(
                f"evaluate: eps must be a radius or a list of radii, but has shape "
                f"{tuple(given.shape)}. {PER_FEATURE}"
            )
        if not self.radii or not all(0 <= radius < math.inf for radius in self.radii):
            raise ValueError(
                f"evaluate: eps must be one or more finite numbers >= 0, not {self.eps!r}"
            )
        if self.threat.norm.startswith("l0") and any(0 < radius < 1 for radius in self.radii):
            raise ValueError("evaluate: in L0, eps counts changes, so one below 1 allows none")

    @property
    def is_minimal(self) -> bool:
        return isinstance(self.eps, str) and self.eps == "minimal"

    @property
    def radii(self) -> list[float]:
        """From the largest down, the order in which they are attacked."""
        return sorted(set(self._given_radii), reverse=True)

    @property
    def _given_radii(self) -> list[float]:
        eps: Any = [] if self.is_minimal else self.eps
        return torch.as_tensor(eps, dtype=torch.float64).flatten().tolist()

    @property
    def examples_kept(self) -> float:
        """How many, from the first sample on."""
        return math.inf if self.keep_examples is True else int(self.keep_examples)

    def check_traits(self, is_random: bool, mixes_samples: bool) -> None:
        is_plain = not self.is_minimal and self.target is None
        if mixes_samples and (is_random or not is_plain or len(self.radii) > 1):
            raise ValueError(
                "evaluate: a sample's logits depend on the rest of its batch, so a batch is "
                "attacked as a whole. That needs one radius, no target and a model that is not "
                "random. Or pass batch_size=1 to score each sample alone"
            )
        if is_random and (unfit := [name for name in self.attacks if name in _MINIMAL_NORM]):
            raise ValueError(
                f"evaluate: the model is random, so it has no boundary for {unfit[0]} to seek. Use "
                "an attack with a budget, such as pgd or apgd"
            )
        if is_random and not is_plain:
            raise ValueError(
                "evaluate: the model is random, so no sample is simply fooled or robust, or has "
                "a smallest perturbation. Give radii and no target, for its expected accuracy"
            )

    def check_against(self, x: Tensor, samples: int | None) -> None:
        """`x` is the first batch, and `samples` how many there are in all, if that is known."""
        given, bounds = self._given_radii, self.threat.bounds
        # A sorted list is a curve, unless the features have ranges of their own.
        is_listed = isinstance(self.eps, list | tuple) or 0 in given
        is_curve = is_listed and self.radii in (given, given[::-1])
        share_a_range = bounds is not None and all(isinstance(side, Real) for side in bounds)
        if x.shape[1:] == (len(given),) != (1,) and not (is_curve and share_a_range):
            raise ValueError(
                f"evaluate: eps has one number for each of the {len(given)} features, so it is not "
                f"taken for radii. {PER_FEATURE}. For a curve, give one radius more"
            )
        if self.target is not None and self._targets().shape not in ((), (samples,)) and samples:
            raise ValueError(
                f"evaluate: target has {len(self.target)} classes for {samples} samples"
            )
        if self._has_mask_rows(x) and samples not in (None, len(self.threat.mask)):
            raise ValueError(
                f"evaluate: the mask has {len(self.threat.mask)} rows for {samples} samples"
            )

    def threat_for(self, indices: Tensor, x: Tensor) -> dict[str, Any]:
        """An attack's keywords for the batch `x`, which has these places in the data."""
        parts = dict(vars(self.threat))
        if self._has_mask_rows(x):
            if indices.max() >= len(parts["mask"]):
                raise ValueError(
                    f"evaluate: the mask has only {len(parts['mask'])} rows, one for each sample"
                )
            parts["mask"] = (rows := torch.as_tensor(parts["mask"]))[indices.to(rows.device)]
        return {name: part for name, part in parts.items() if part is not None or name == "bounds"}

    def targets_for(self, indices: Tensor, classes: int) -> Tensor:
        targets = self._targets()
        if not 0 <= targets.min() <= targets.max() < classes:
            raise ValueError(f"evaluate: a target must be one of the classes 0 to {classes - 1}")
        if targets.dim() and indices.max() >= len(targets):
            raise ValueError(
                f"evaluate: target has only {len(targets)} classes, one for each sample"
            )
        return targets[indices] if targets.dim() else targets.expand(len(indices))

    def _targets(self) -> Tensor:
        try:
            targets = torch.as_tensor(self.target)
            labels = as_labels(torch.atleast_1d(targets), len(torch.atleast_1d(targets))).cpu()
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"evaluate: target must be a class, or one for each sample: {error}"
            ) from error
        return labels if targets.dim() else labels[0]

    def _has_mask_rows(self, x: Tensor) -> bool:
        shape = torch.as_tensor(1 if self.threat.mask is None else self.threat.mask).shape
        return len(shape) == x.dim() and shape[0] > 1

    def record(self) -> dict[str, Any]:
        """For the report, as JSON."""
        engine, threat = dataclasses.asdict(self.options), self.threat
        if engine["draws"] is None:  # Version 1 has no such entry.
            del engine["draws"]
        names = (
            PROTOCOLS[self.protocol] if each == DEFAULT else name_of(each) for each in self.attacks
        )
        return {
            "protocol": " + ".join(names),
            "eps": "minimal" if self.is_minimal else sorted(self.radii),
            "target": None if self.target is None else identity_of(self._targets().tolist()),
            "surrogate": self.has_surrogate or None,
            "norm": threat.norm,
            "bounds": None if threat.bounds is None else [_listed(side) for side in threat.bounds],
            "mask": None if threat.mask is None else identity_of(torch.as_tensor(threat.mask) != 0),
            "scale": _listed(threat.scale),
            "levels": None if threat.levels is None else int(threat.levels),
            "seed": int(self.seed),
            "batch_size": int(self.batch_size),
            "engine": engine | {"precision": engine["precision"] and str(engine["precision"])},
        }

    def identity(self) -> dict[str, Any]:
        """All that a resumed run, or another rank, must share."""
        functions = [identity_of(attack) for attack in self.attacks if callable(attack)]
        return self.record() | {
            "attacks": functions or None,
            "keep_examples": str(self.examples_kept),
        }


def _listed(numbers: Any) -> Any:
    """JSON has no infinity, so an open side is null."""
    if isinstance(numbers, list):
        return [_listed(value) for value in numbers]
    if numbers is None or isinstance(numbers, float):
        return numbers if numbers is not None and math.isfinite(numbers) else None
    return _listed(torch.as_tensor(numbers, dtype=torch.float64).tolist())
