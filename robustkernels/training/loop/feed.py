"""One rank's training batches, in an order that depends only on the seed and the epoch."""

import hashlib
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler, SequentialSampler

from robustkernels._utils.distributed import Ranks
from robustkernels._utils.seeds import seed_for
from robustkernels.data import Data, ImageSet, as_batches

Source = Dataset[Any] | DataLoader[Any]


def as_source(data: Data, device: torch.device) -> Source:
    """Tensors become an ``ImageSet`` on ``device``."""
    if isinstance(data, Dataset | DataLoader) and not isinstance(data, ImageSet):
        return data
    batches: Any = as_batches(data, 1, shuffle=False, device=device)
    return batches.data


def is_indexed(source: Source) -> bool:
    return not isinstance(source, DataLoader | IterableDataset)


class Feed:
    """The ranks share each batch of a set that can be indexed. A loader's batches stay its own."""

    def __init__(
        self, source: Source, batch_size: int, ranks: Ranks, seed: int, workers: int
    ) -> None:
        if batch_size < ranks.count:
            raise ValueError(f"fit: batch_size must be at least {ranks.count}, got {batch_size}")
        if isinstance(source, IterableDataset):
            # Without workers, each of which would yield the whole stream.
            source = DataLoader(source, batch_size // ranks.count)
        self.source: Any = source
        self._batch_size, self._ranks, self._seed, self._workers = batch_size, ranks, seed, workers
        self._length = self._count_batches()
        ranks.check_same(self._length, "fit: every rank must have the same number of batches")
        if not self._length:
            raise ValueError("fit: data is empty, or has fewer images than there are ranks")

    def __len__(self) -> int:
        return self._length

    def fingerprint(self) -> str:
        """Enough to tell that a resumed run was given other data."""
        if isinstance(self.source, DataLoader):
            return f"{len(self)} batches"
        described = f"{len(self.source)} images in batches of {self._batch_size}"
        if not isinstance(self.source, ImageSet):
            return described
        digest = hashlib.sha256(self.source.labels.cpu().contiguous().numpy().tobytes())
        digest.update(self.source.images[:16].detach().float().cpu().numpy().tobytes())
        return f"{described}, digest {digest.hexdigest()[:12]}"

    def example(self) -> Sequence[Tensor]:
        batch = next(self.epoch(0), None)
        if batch is None:
            raise ValueError("fit: the data can be read only once, and each epoch reads it anew")
        if not isinstance(batch, tuple | list) or len(batch) != 2:
            raise TypeError("fit: each item of the data must be a pair of an image and its label")
        return batch

    def epoch(self, number: int) -> Iterator[Sequence[Tensor]]:
        """Draws nothing until it is asked for a batch."""
        source, seed = self.source, seed_for(self._seed, "order", number)
        if isinstance(source, DataLoader):
            if hasattr(source.sampler, "set_epoch"):
                source.sampler.set_epoch(number)
            for generator in (source.generator, getattr(source.sampler, "generator", None)):
                if isinstance(generator, torch.Generator):
                    generator.manual_seed(seed_for(seed, self._ranks.rank))
            yield from source
            return
        order = torch.randperm(len(source), generator=torch.Generator().manual_seed(seed))
        if isinstance(source, ImageSet):
            yield from (source[rows] for rows in self._shares(order.to(source.images.device)))
        else:
            shares = [rows.tolist() for rows in self._shares(order)]
            yield from DataLoader(source, batch_sampler=shares, num_workers=self._workers)

    def _shares(self, order: Tensor) -> Iterator[Tensor]:
        for rows in order.split(self._batch_size)[: len(self)]:
            yield rows[self._ranks.rank :: self._ranks.count]

    def _count_batches(self) -> int:
        source, ranks = self.source, self._ranks.count
        if not isinstance(source, DataLoader):
            whole, rest = divmod(len(source), self._batch_size)
            # BatchNorm cannot train on one image, so each rank needs two of a last, short batch.
            return whole + int(rest >= (2 if whole else 1) * ranks)
        if ranks > 1 and _loads_everything(source):
            raise ValueError(
                "fit: every rank would load the whole of this DataLoader; "
                "give it a DistributedSampler, or pass its data set"
            )
        if isinstance(source.dataset, IterableDataset) and not isinstance(source.dataset, Sized):
            return sum(1 for _ in source)
        return len(source)


def _loads_everything(loader: DataLoader[Any]) -> bool:
    sampler = getattr(loader.batch_sampler, "sampler", None)
    return isinstance(sampler, RandomSampler | SequentialSampler)
