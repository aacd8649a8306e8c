"""Takes pixels and labels out of CIFAR's Python version without unpickling it.

``pickletools.genops`` only lists a pickle's instructions. Nothing is imported, built or called.
"""

import itertools
import pickletools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

_FLAGS = {"NEWTRUE": True, "NEWFALSE": False}
_LITERAL_TYPES = ("int", "int_or_bool", "bytes", "bytes_or_str", "str")


def pickled_records(raw: bytes, label_keys: Sequence[str], pixels: int) -> Tensor:
    """A row of bytes for each image, as in the binary version: its labels, then its pixels."""
    literals = list(_literals(raw))
    columns = [_integers_after(key, literals) for key in label_keys]
    count = len(columns[0])
    if any(len(column) != count for column in columns):
        raise ValueError(f"its {' and '.join(label_keys)} differ in length")
    # NumPy pickles an array's state as (..., whether it is in Fortran order, its bytes).
    for fortran, value in itertools.pairwise(literals):
        if isinstance(value, bytes) and len(value) == count * pixels:
            flat = torch.frombuffer(bytearray(value), dtype=torch.uint8)
            images = flat.view(pixels, count).T if fortran else flat.view(count, pixels)
            return torch.cat([torch.tensor(columns, dtype=torch.uint8).T, images], dim=1)
    raise ValueError(f"it has {count} labels, but no array of as many images")


def _literals(raw: bytes) -> Iterator[int | bytes]:
    for opcode, value, _ in pickletools.genops(raw):
        if opcode.name in _FLAGS:
            yield _FLAGS[opcode.name]
        elif [kind.name in _LITERAL_TYPES for kind in opcode.stack_after] == [True]:
            # genops decodes Python 2's byte strings as Latin-1.
            yield value.encode("latin-1", "replace") if isinstance(value, str) else value  # type: ignore[misc]


def _integers_after(key: str, literals: list[int | bytes]) -> list[int | bytes]:
    rest = literals[literals.index(key.encode()) + 1 :] if key.encode() in literals else []
    labels = list(itertools.takewhile(lambda value: isinstance(value, int), rest))
    if not labels or not set(labels) <= set(range(256)):
        raise ValueError(f"it has no list of class indices named {key!r}")
    return labels
