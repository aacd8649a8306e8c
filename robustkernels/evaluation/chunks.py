"""Cuts the data into numbered chunks, and gathers those into pools that are attacked together."""

import hashlib
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from robustkernels.data import DataSource

# A pool holds at most so many chunks and, unless it is one chunk, so many input values.
_MOST_CHUNKS, _MOST_VALUES = 16, 1 << 23


class Chunk(NamedTuple):
    first_index: int
    x: Tensor
    y: Tensor

    @property
    def indices(self) -> Tensor:
        return torch.arange(len(self.y), device="cpu") + self.first_index

    def digest(self) -> str:
        """Part of the format of a stored chunk."""
        result = hashlib.blake2b(repr((self.x.shape, self.x.dtype)).encode(), digest_size=16)
        for tensor in (self.x, self.y):
            result.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return result.hexdigest()


class ChunkResult(NamedTuple):
    record: dict[str, Any]  # JSON: "first_index", "samples", "stages" and "evidence".
    examples: dict[str, Tensor]  # "images" and "adversarial", if any are kept.


def chunks(
    source: DataSource, size: int, device: torch.device | None, workers: int | None
) -> Iterator[Chunk]:
    """Chunk k holds the samples from `k * size` on. The data stays on its own device."""
    for number, (x, y) in enumerate(source.batches(size, *source.loading_for(device, workers))):
        yield Chunk(number * size, x.detach(), y)


def pools(stream: Iterable[Chunk], start_small: bool, apart: bool) -> Iterator[list[Chunk]]:
    """Few samples outlast the first attacks, so those of several chunks fill the model's batches.

    With `start_small`, a pool is no larger than all before it, so an interruption loses at most
    half of the work. With `apart`, each chunk is a pool.
    """
    pool: list[Chunk] = []
    done = 0
    for chunk in stream:
        pool.append(chunk)
        room = min(_MOST_CHUNKS, _MOST_VALUES // max(pool[0].x.numel(), 1))
        if apart or len(pool) >= (min(room, done) if start_small else room):
            yield pool
            pool, done = [], done + len(pool)
    if pool:
        yield pool
