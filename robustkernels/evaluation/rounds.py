"""The rounds of restarts. Later rounds take only the samples that are nearer to being fooled."""

from typing import NamedTuple


class Restart(NamedTuple):
    start: str  # One of `STARTS`.
    rank: int  # Of its target class, from the nearest on. For "fab", from the likeliest on.


class Round(NamedTuple):
    """A run is made only if its gap is below `widest_gap`, and below `spreads` spreads."""

    runs: list[Restart]
    steps: int
    widest_gap: float
    spreads: float | None = 6
    loss: str = "margin"


def _runs(start: str, *ranks: int) -> list[Restart]:
    return [Restart(start, rank) for rank in ranks]


_MIXED = [*_runs("blocks", 0, 1), *_runs("kick", 0)]
_KICKS = [*_runs("kick", 0, 0), *_runs("nudge", 0)]
_WIDE = [*_runs("blocks", 0, 0, 1), *_runs("uniform", 0), *_KICKS]

_FIRST = [
    Round(_runs("blocks", 0), 20, 2.0, None),
    Round(_runs("kick", 0), 20, 0.45),
    Round(_runs("blocks", 1, 2), 20, 0.25),
]
_LATER = [
    Round(_runs("blocks", 0), 20, 0.35),
    Round(_runs("square", 0), 20, 0.25, 2),
    Round(_MIXED, 20, 0.12),
    Round(_runs("uniform", 0, 1), 60, 0.07, loss="dlr"),
    Round([*_runs("square", 0), *_runs("fab", 0), *_runs("kick", 0)], 20, 0.07),
    Round(_KICKS, 20, 0.06),
    Round(_WIDE, 20, 0.04),
    Round([*_runs("uniform", 0, 1), *_runs("blocks", 0), *_runs("kick", 0)], 100, 0.025),
    *[Round(_KICKS, 30, 0.025), Round(_WIDE, 30, 0.015)] * 2,
]
# A model hardened against Linf can be flat inside an L2 ball, yet fall to a few large changes. FAB
# reaches those from outside the ball, and Square without a gradient.
_L2 = [
    Round([*_runs("fab", 0), *_runs("square", 0)], 15, 0.6, 3),
    Round(_runs("fab", 1, 2, 3), 15, 0.45, 1),
    Round(_runs("square", 0, 1, 2), 15, 0.35, 1),
    Round(_runs("fab", 4, 5, 6, 7, 8), 15, 0.35, 0.6),
    *[Round(_runs("square", 0, 0, 1), 15, 0.3, 0.5)] * 2,
]

ROUNDS = {"linf": _FIRST + _LATER, "l2": _FIRST + _L2 + _LATER}
