"""Digests of data, which tell a resumed job that it was given other data."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from robustkernels._utils.seeds import seeded
from robustkernels.data.conversion import INPUT_KEYS, LABEL_KEYS, Batch

_LABELS_READ, _INPUTS_READ = 2048, 128
_BYTES_AT_ONCE = 1 << 26


def digest(parts: Iterable[Any]) -> str:
    """Tensors count by dtype, shape and values, bytes as they are, and the rest by ``repr``."""
    result = hashlib.sha256()
    for part in parts:
        if not isinstance(part, Tensor):
            result.update(part if isinstance(part, bytes) else repr(part).encode())
            continue
        result.update(repr((part.dtype, part.shape)).encode())
        rows = torch.atleast_1d(part.detach())
        for block in rows.split(max(1, _BYTES_AT_ONCE // max(1, rows[:1].nbytes))):
            dense = block.to("cpu", memory_format=torch.contiguous_format, copy=True)
            result.update(dense.view(-1).view(torch.uint8).numpy().data)
    return result.hexdigest()[:32]


def fingerprint_of_samples(data: Any, collate: Callable[[list[Any]], Batch]) -> str:
    if callable(getattr(data, "fingerprint", None)):
        return str(data.fingerprint())
    if type(data) is TensorDataset:
        return digest(data.tensors)
    if type(data) is Subset:
        return digest(
            [fingerprint_of_samples(data.dataset, collate), torch.as_tensor(data.indices)]
        )
    if type(data) is ConcatDataset:
        return digest(fingerprint_of_samples(part, collate) for part in data.datasets)

    def spread(most: int) -> Iterator[Batch]:
        count = min(most, len(data))
        return (collate([data[n * len(data) // count]]) for n in range(count))

    return digest(chain([len(data)], _held_arrays(data), _stable_parts(spread)))


def fingerprint_of_batches(read: Callable[[], Iterator[Batch]], in_memory: bool) -> str:
    if in_memory:
        return digest(chain.from_iterable(read()))
    return digest(_stable_parts(lambda most: islice(read(), min(most, _INPUTS_READ))))


def _stable_parts(read: Callable[[int], Iterator[Batch]]) -> list[str]:
    """Seeding fixes most augmentation. What still differs between two reads is left out."""

    def column(index: int, most: int) -> str:
        with seeded(0, torch.device("cpu")):
            return digest(batch[index] for batch in read(most))

    stable = [column(index, _INPUTS_READ) == column(index, _INPUTS_READ) for index in (0, 1)]
    return [column(n, most) for n, most in enumerate((_INPUTS_READ, _LABELS_READ)) if stable[n]]


def _held_arrays(data: Any) -> Iterator[Any]:
    """Data sets often keep all their inputs or labels in an attribute with a usual name."""
    for name, held in sorted(getattr(data, "__dict__", {}).items()):
        if name.lower().strip("_") not in (*INPUT_KEYS, *LABEL_KEYS):
            continue
        if isinstance(held, Tensor):
            yield held
        elif type(held) is np.ndarray and held.dtype.kind in "biuf":
            yield from (row.tobytes() for row in np.array_split(np.atleast_1d(held), 64))
        elif isinstance(held, list) and all(isinstance(label, int) for label in held):
            yield held
