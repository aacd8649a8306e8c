"""Checks of arguments. `owner` is the function or class that an error names."""

import math
from collections.abc import Collection
from numbers import Integral, Real


def check_choice(owner: str, name: str, value: object, choices: Collection[object]) -> None:
    if value not in tuple(choices):
        raise ValueError(f"{owner}: {name} must be one of {tuple(choices)}, not {value!r}")


def check_counts(owner: str, least: int, **counts: object) -> None:
    for name, count in counts.items():
        if not isinstance(count, Integral) or int(count) < least:
            raise ValueError(f"{owner}: {name} must be an integer >= {least}, not {count!r}")


def check_sizes(owner: str, **sizes: float | None) -> None:
    """Each is None, or a finite number that is not negative."""
    for name, size in sizes.items():
        is_number = isinstance(size, Real) or hasattr(size, "__float__")
        if size is not None and not (is_number and 0 <= size < math.inf):
            raise ValueError(f"{owner}: {name} must be finite and not negative, not {size!r}")
