"""One rank's training batches, in an order that depends only on the seed and the epoch."""

from collections.abc import Iterator, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.seeds import seed_for
from robustkernels.data import DataSource, ImageSet
from robustkernels.data.conversion import Batch


class Loader:
    """The ranks divide each batch of a set that can be indexed. A DataLoader's stay its own."""

    def __init__(
        self,
        source: DataSource,
        batch_size: int,
        ranks: Ranks,
        seed: int,
        device: torch.device,
        workers: int | None,
    ) -> None:
        if batch_size < ranks.count:
            raise ValueError(f"fit: batch_size must be at least {ranks.count}, got {batch_size}")
        if not source.is_repeatable:
            raise ValueError(_READ_ONCE)
        self.source = source
        self._batch_size, self._ranks, self._seed = batch_size, ranks, seed
        self._loading, self._pins = source.loading_for(device, workers), device.type == "cuda"
        self._length = self._count_batches()
        if not self._length:
            raise ValueError("fit: data is empty, or has fewer images than there are ranks")

    def __len__(self) -> int:
        return self._length

    def example(self) -> Batch:
        batch = next(self.epoch(0), None)
        if batch is None:
            raise ValueError(_READ_ONCE)
        return batch

    def epoch(self, number: int) -> Iterator[Batch]:
        """Draws nothing until it is asked for a batch."""
        for x, y in self._batches(number):
            yield self._pinned(x), self._pinned(y)

    def _pinned(self, tensor: Tensor) -> Tensor:
        """A copy to a GPU from any other memory may wait for it."""
        return tensor.contiguous().pin_memory() if self._pins and tensor.is_cpu else tensor

    def _batches(self, number: int) -> Iterator[Batch]:
        data, ranks, seed = self.source.data, self._ranks, seed_for(self._seed, "order", number)
        if isinstance(data, DataLoader):
            if hasattr(data.sampler, "set_epoch"):
                data.sampler.set_epoch(number)
            for generator in (data.generator, getattr(data.sampler, "generator", None)):
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(seed_for(seed, ranks.rank))
        if not self.source.is_indexed:
            yield from self.source.own_batches(self._batch_size // ranks.count)
            return
        order = torch.randperm(len(data), generator=torch.Generator().manual_seed(seed))
        order = order.to(data.images.device) if isinstance(data, ImageSet) else order
        batches = order.split(self._batch_size)[: len(self)]
        yield from self.source.take((b[ranks.rank :: ranks.count] for b in batches), *self._loading)

    def _count_batches(self) -> int:
        data, ranks = self.source.data, self._ranks.count
        if self.source.is_indexed:
            whole, rest = divmod(len(data), self._batch_size)
            # BatchNorm cannot train on one image, so each rank needs two of a last, short batch.
            return whole + int(rest >= (2 if whole else 1) * ranks)
        if ranks > 1 and _loads_everything(data):
            raise ValueError(
                "fit: every rank would load the whole of this DataLoader; "
                "give it a DistributedSampler, or pass its data set"
            )
        if isinstance(data, DataLoader) and isinstance(data.dataset, Sized):
            return len(data)
        if isinstance(data, IterableDataset) and isinstance(data, Sized):
            return -(-len(data) // (self._batch_size // ranks))
        return sum(1 for _ in self.epoch(0))


_READ_ONCE = "fit: the data can be read only once, and each epoch reads it anew"


def _loads_everything(data: Any) -> bool:
    sampler = getattr(getattr(data, "batch_sampler", None), "sampler", None)
    return isinstance(sampler, RandomSampler | SequentialSampler)
