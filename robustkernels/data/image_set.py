"""A labelled set held in memory, and its batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

Batch = tuple[Tensor, Tensor]


class ImageSet(Dataset[Batch]):
    """Floating-point ``images`` ``[n, ...]`` and their class indices ``labels`` ``[n]``.

    It is a torch ``Dataset``, but ``batches`` is faster than a ``DataLoader``: it makes a batch
    with one gather, on the device that holds the set.
    """

    def __init__(self, images: Tensor, labels: Tensor) -> None:
        if not (isinstance(images, Tensor) and isinstance(labels, Tensor)):
            raise TypeError(
                "ImageSet: images and labels must be tensors, "
                f"got {type(images).__name__} and {type(labels).__name__}"
            )
        if not images.is_floating_point():
            raise TypeError(
                f"ImageSet: images must be floating point, got {images.dtype}; divide bytes by 255"
            )
        if labels.is_floating_point() or labels.ndim != 1:
            raise TypeError(
                "ImageSet: labels must be class indices of shape [n], not soft labels; "
                f"got {labels.dtype} of shape {list(labels.shape)}"
            )
        if len(images) != len(labels):
            raise ValueError(f"ImageSet: {len(images)} images but {len(labels)} labels")
        self.images = images
        self.labels = labels.long()

    @staticmethod
    def from_dataset(dataset: Dataset[Any]) -> "ImageSet":
        """Reads every ``(image, label)`` once, so random transforms are not drawn again."""
        # With its own generator, the loader draws no seed from torch's.
        batches = list(DataLoader(dataset, 1024, generator=torch.Generator()))
        if not batches:
            raise ValueError("ImageSet: the data set is empty")
        if not isinstance(batches[0], list | tuple) or len(batches[0]) != 2:
            raise TypeError("ImageSet: each item must be a pair of an image and its label")
        return ImageSet(*(torch.cat(column) for column in zip(*batches, strict=True)))

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice | Tensor) -> Batch:
        return self.images[index], self.labels[index]

    def __repr__(self) -> str:
        return f"ImageSet({list(self.images.shape)}, device={self.images.device})"

    def to(self, device: torch.device | str) -> "ImageSet":
        return ImageSet(self.images.to(device), self.labels.to(device))

    def split(self, held_out: int, *, seed: int = 0) -> tuple["ImageSet", "ImageSet"]:
        """The rest, and ``held_out`` images drawn at random: the same ones for the same seed."""
        if not 0 < held_out < len(self):
            raise ValueError(f"split: held_out must be from 1 to {len(self) - 1}, got {held_out}")
        order = torch.randperm(len(self), generator=torch.Generator().manual_seed(seed))
        return ImageSet(*self[order[held_out:]]), ImageSet(*self[order[:held_out]])

    def batches(self, batch_size: int, *, shuffle: bool = False) -> "Batches":
        return Batches(self, batch_size, shuffle)


@dataclass(frozen=True)
class Batches:
    """Every image of a set once per pass. Each shuffled pass draws a new order from torch's RNG."""

    data: ImageSet
    batch_size: int
    shuffle: bool

    def __post_init__(self) -> None:
        if self.batch_size < 1:
            raise ValueError(f"batch_size must be at least 1, got {self.batch_size}")

    def __len__(self) -> int:
        return math.ceil(len(self.data) / self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        make_order = torch.randperm if self.shuffle else torch.arange
        order = make_order(len(self.data), device=self.data.images.device)
        for start in range(0, len(order), self.batch_size):
            yield self.data[order[start : start + self.batch_size]]


class Splits(NamedTuple):
    """A data set's two parts. ``train.split(n)`` gives a validation set."""

    train: ImageSet
    test: ImageSet
