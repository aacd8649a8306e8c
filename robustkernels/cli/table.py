"""Aligned columns of text."""

from collections.abc import Sequence


def print_table(rows: Sequence[Sequence[str]], align: str) -> None:
    """``align`` has a ``<`` or a ``>`` for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = zip(row, align, widths, strict=True)
        print("  ".join(f"{cell:{side}{width}}" for cell, side, width in cells).rstrip())
