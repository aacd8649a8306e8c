"""The attacks as each paper ran them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels import attacks
from robustkernels.reproduction.budgets import Budget

IB_RADII = (2 / 255, 8 / 255, 16 / 255)


@dataclass(frozen=True)
class Probe:
    """An attack at several strengths. ``run`` gives the attacked batch for each."""

    name: str
    parameter: str  # What a strength is. "eps" also gets a figure from `rk.evaluate`.
    strengths: tuple[float, ...]
    run: Callable[..., Iterator[Tensor]]
    settings: dict[str, Any] = field(default_factory=dict)
    searches: bool = False  # For a small perturbation, which takes far longer.

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        return self.run(model, x, y, self.strengths, **self.settings)


def _in_ball(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    radii: tuple[float, ...],
    *,
    attack: str,
    label: str,
    steps: int | None = None,
    steps_per_eps: int = 1,
) -> Iterator[Tensor]:
    for eps in radii:
        stepping = {} if steps is None else dict(steps=steps, step_size=eps / steps_per_eps)
        yield getattr(attacks, attack)(
            model, x, y if label == "true" else None, eps=eps, **stepping
        )


def _targeted(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    strengths: tuple[float, ...],
    *,
    attack: str,
    **settings: Any,
) -> Iterator[Tensor]:
    with torch.no_grad():
        classes = model(x[:1]).shape[1]
    targets = (y + torch.randint_like(y, 1, classes)) % classes
    for strength in strengths:
        own = dict(gamma=strength) if attack == "jsma" else dict(c=strength, targeted=True)
        yield getattr(attacks, attack)(model, x, targets, **own, **settings)


def _shrunk(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    radii: tuple[float, ...],
    *,
    attack: str,
    **settings: Any,
) -> Iterator[Tensor]:
    """Runs free, and is then cut back to each radius in its own norm."""
    shift = getattr(attacks, attack)(model, x, y, **settings) - x
    for eps in radii:
        if settings.get("norm") == "linf":
            yield x + shift.clamp(-eps, eps)
        else:
            yield x + shift.renorm(2, 0, eps)


def wei(data: str) -> list[Probe]:
    """Those of F+D's table 1. Its table 3 has the first four."""

    def pick(grey: Any, colour: Any) -> Any:
        return grey if data.endswith("mnist") else colour

    one_step = dict(attack="fgsm", label="predicted")
    steps = dict(label="predicted", steps=10, steps_per_eps=10)
    radii = pick((0.05, 0.1, 0.15), (0.01, 0.02, 0.03))
    jsma = dict(attack="jsma", theta=pick(0.2, 0.1), keep_failures=True)
    penalty = dict(steps=1000, search_steps=1, lr=0.01)
    cw, ead = penalty | dict(attack="carlini_wagner"), penalty | dict(attack="ead", beta=0.01)
    return [
        Probe("FGSM", "eps", pick((0.1, 0.2, 0.3), (0.01, 0.02, 0.04)), _in_ball, one_step),
        *(
            Probe(name.upper(), "eps", radii, _in_ball, steps | dict(attack=name))
            for name in ("bim", "mim", "pgd")
        ),
        Probe("JSMA", "gamma", pick((0.1, 0.2, 0.4), (0.05, 0.1, 0.15)), _targeted, jsma, True),
        Probe("C&W", "c", pick((0.1, 1, 5), (0.001, 0.01, 0.1)), _targeted, cw, True),
        Probe("EAD", "c", pick((1, 5, 10), (0.1, 1, 5)), _targeted, ead, True),
    ]


def dong(budget: Budget, pgd_steps: tuple[int, ...], radii: tuple[float, ...]) -> list[Probe]:
    """Those of IB's tables, with foolbox's defaults."""
    pgd = dict(attack="pgd", label="true", steps_per_eps=30)
    cw = dict(attack="carlini_wagner", steps=budget.cw_steps, search_steps=budget.cw_rounds)
    deepfool = dict(attack="deepfool", norm="linf", steps=50)
    return [
        Probe("FGSM", "eps", radii, _in_ball, dict(attack="fgsm", label="true")),
        *(Probe(f"PGD-{n}", "eps", radii, _in_ball, pgd | dict(steps=n)) for n in pgd_steps),
        Probe("C&W", "eps", radii, _shrunk, cw, True),
        Probe("DeepFool", "eps", radii, _shrunk, deepfool, True),
    ]
