"""A labelled set held in memory, and its batches."""

import copy
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from robustkernels.data.classes import class_names_of, preprocessing_of
from robustkernels.data.conversion import Batch, as_batch, collate
from robustkernels.data.fingerprint import digest


class ImageSet(Dataset[Batch]):
    """Labelled samples held in memory.

    It is a torch ``Dataset``, but ``batches`` is faster than a ``DataLoader``: it makes a batch
    with one gather, on the device that holds the set.

    Args:
        images: a floating-point tensor ``[n, ...]``, or an array of floats or bytes.
        labels: their class indices ``[n]``.
        class_names: the name of each label.
        preprocessing: how image files became ``images``, as ``ImageFolder`` records it.
    """

    def __init__(
        self,
        images: Any,
        labels: Any,
        class_names: Sequence[str] | None = None,
        preprocessing: dict[str, Any] | None = None,
    ) -> None:
        self.images, self.labels = as_batch((images, labels))
        if not self.images.is_floating_point():
            raise TypeError(
                f"images must be floating point, got {self.images.dtype}; divide bytes by 255"
            )
        self.class_names = None if class_names is None else list(class_names)
        self.preprocessing = preprocessing
        self.has_given_order: bool | None = None  # As in the ImageFolder that it was read from.

    @staticmethod
    def from_dataset(dataset: Dataset[Any]) -> "ImageSet":
        """Reads every sample once, so random transforms are not drawn again.

        Args:
            dataset: any ``Dataset`` of labelled samples.
        """
        # With its own generator, the loader draws no seed from torch's.
        batches = list(DataLoader(dataset, 1024, collate_fn=collate, generator=torch.Generator()))
        if not batches:
            raise ValueError("ImageSet: the data set is empty")
        x, y = (torch.cat(column) for column in zip(*batches, strict=True))
        data = ImageSet(x, y, class_names_of(dataset), preprocessing_of(dataset))
        data.has_given_order = getattr(dataset, "has_given_order", None)
        return data

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int | slice | Tensor) -> Batch:
        return self.images[index], self.labels[index]

    def __repr__(self) -> str:
        return f"ImageSet({list(self.images.shape)}, device={self.images.device})"

    def to(self, device: torch.device | str) -> "ImageSet":
        """The same set on another device.

        Args:
            device: where to.
        """
        return self._holding(self.images.to(device), self.labels.to(device))

    def subset(self, rows: slice | Tensor) -> "ImageSet":
        """Some of the samples.

        Args:
            rows: their indices.
        """
        return self._holding(*self[rows])

    def split(self, held_out: int, *, seed: int = 0) -> tuple["ImageSet", "ImageSet"]:
        """The rest, and some samples drawn at random.

        Args:
            held_out: how many to draw.
            seed: the same seed draws the same samples.
        """
        rest, drawn = split_indices(len(self), held_out, seed)
        return self.subset(rest), self.subset(drawn)

    def batches(self, batch_size: int, *, shuffle: bool = False) -> "Batches":
        """Every sample once per pass, as ``(x, y)`` batches.

        Args:
            batch_size: of every batch but the last.
            shuffle: whether each pass draws a new order from torch's generator.
        """
        return Batches(self, batch_size, shuffle)

    def fingerprint(self) -> str:
        """A digest of all the images and labels."""
        return digest([self.images, self.labels])

    def _holding(self, images: Tensor, labels: Tensor) -> "ImageSet":
        other = copy.copy(self)
        other.images, other.labels = as_batch((images, labels))
        return other


def split_indices(length: int, held_out: int, seed: int) -> tuple[Tensor, Tensor]:
    if not 0 < held_out < length:
        raise ValueError(f"split: held_out must be from 1 to {length - 1}, got {held_out}")
    order = torch.randperm(length, generator=torch.Generator().manual_seed(seed))
    return order[held_out:], order[:held_out]


@dataclass(frozen=True)
class Batches:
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
    """A data set's two parts.

    Args:
        train: to train on. ``train.split(n)`` gives a validation set.
        test: to evaluate on.
    """

    train: ImageSet
    test: ImageSet
