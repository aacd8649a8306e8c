"""Batches from every kind of data that the library accepts."""

from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

from robustkernels.data.image_set import Batches, ImageSet, Splits
from robustkernels.data.source import Data


def as_batches(
    data: Data, batch_size: int, *, shuffle: bool, device: torch.device
) -> Batches | DataLoader[Any]:
    """Batch an ``ImageSet`` or ``(images, labels)`` on ``device``, or load any other ``Dataset``.

    A ``DataLoader`` keeps its own batch size and order.
    """
    if isinstance(data, Splits):
        raise TypeError("data holds a training and a test set: pass data.train or data.test")
    if isinstance(data, tuple | list) and len(data) == 2:
        data = ImageSet(*data)
    if isinstance(data, ImageSet):
        return data.to(device).batches(batch_size, shuffle=shuffle)
    if isinstance(data, Dataset):
        shuffle = shuffle and not isinstance(data, IterableDataset)
        return DataLoader(data, batch_size, shuffle=shuffle)
    if isinstance(data, DataLoader):
        return data
    raise TypeError(
        f"data must be (images, labels), a Dataset or a DataLoader, got {type(data).__name__}"
    )
