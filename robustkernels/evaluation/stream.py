"""Cuts any data into numbered chunks, whatever its own batches are."""

import hashlib
from collections.abc import Iterable, Iterator, Sized
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset

from robustkernels.data import Data, DataSource, ImageSet, Splits, as_batches


class Chunk(NamedTuple):
    first_index: int
    x: Tensor
    y: Tensor

    def digest(self) -> str:
        result = hashlib.blake2b(repr((self.x.shape, self.x.dtype)).encode(), digest_size=16)
        for tensor in (self.x, self.y):
            result.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        return result.hexdigest()


def chunks(data: Data, size: int) -> Iterator[Chunk]:
    """Chunk k holds the samples from `k * size` on. The data stays on its own device."""
    if isinstance(data, DataSource):
        return _cut(data.batches(size), size)
    if isinstance(data, tuple | list) and len(data) == 2 and not isinstance(data, Splits):
        data = ImageSet(*data)
    home = data.images.device if isinstance(data, ImageSet) else torch.device("cpu")
    return _cut(as_batches(data, size, shuffle=False, device=home), size)


def known_length(data: Data) -> int | None:
    if isinstance(data, DataSource):
        return data.length
    source: Any = data
    if isinstance(data, tuple | list):
        source = data[-1]
    elif isinstance(data, DataLoader):
        plain = type(data.batch_sampler) is BatchSampler and not data.drop_last
        source = data.sampler if plain and not isinstance(data.dataset, IterableDataset) else None
    elif not isinstance(data, Dataset):
        return None
    return len(source) if isinstance(source, Sized) else None


def _cut(batches: Iterable[Any], size: int) -> Iterator[Chunk]:
    waiting: list[ImageSet] = []
    first_index = 0

    def joined() -> tuple[Tensor, Tensor]:
        return torch.cat([b.images for b in waiting]), torch.cat([b.labels for b in waiting])

    for batch in batches:
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError(
                f"evaluate: the data must give pairs (images, labels), not {batch!r:.80}"
            )
        waiting.append(ImageSet(batch[0], batch[1]))
        if sum(map(len, waiting)) < size:
            continue
        x, y = joined()
        whole = len(y) - len(y) % size
        for start in range(0, whole, size):
            yield Chunk(
                first_index + start, x[start : start + size].detach(), y[start : start + size]
            )
        first_index += whole
        waiting = [ImageSet(x[whole:], y[whole:])]
    if sum(map(len, waiting)):
        x, y = joined()
        yield Chunk(first_index, x.detach(), y)
