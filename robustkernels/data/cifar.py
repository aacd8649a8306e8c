"""CIFAR-10 and CIFAR-100, read from their binary version."""

import math
from pathlib import Path

import torch

from robustkernels.data.files import Location
from robustkernels.data.image_set import ImageSet, Splits

_IMAGE_SHAPE = (3, 32, 32)


def load_cifar10(folder: Location) -> Splits:
    """Krizhevsky's CIFAR-10, 3x32x32 in [0, 1], from ``folder`` or its ``cifar-10-batches-bin``."""
    parts = [f"data_batch_{n}.bin" for n in range(1, 6)], ["test_batch.bin"]
    return Splits(*(_read(folder, "cifar-10-batches-bin", names, (10,), 0) for names in parts))


def load_cifar100(folder: Location, *, coarse: bool = False) -> Splits:
    """CIFAR-100 from ``folder`` or its ``cifar-100-binary``. ``coarse`` takes its 20 classes."""
    parts, column = (["train.bin"], ["test.bin"]), 0 if coarse else 1
    return Splits(*(_read(folder, "cifar-100-binary", names, (20, 100), column) for names in parts))


def _read(
    folder: Location, archive: str, names: list[str], classes: tuple[int, ...], column: int
) -> ImageSet:
    """A record is one byte for each labelling in ``classes``, and then the pixels."""
    root, size = Path(folder).expanduser(), len(classes) + math.prod(_IMAGE_SHAPE)
    parts = []
    for name in names:
        path = (root / archive if (root / archive).is_dir() else root) / name
        if not path.is_file():
            raise FileNotFoundError(
                f"no {name} in {root} or its {archive}. CIFAR is read from its binary version, "
                "as the Python version is a pickle"
            )
        raw = bytearray(path.read_bytes())
        if not raw or len(raw) % size:
            raise ValueError(f"{path} is truncated: {len(raw)} bytes are not records of {size}")
        records = torch.frombuffer(raw, dtype=torch.uint8).view(-1, size)
        if (records[:, : len(classes)] >= torch.tensor(classes)).any():
            raise ValueError(f"{path} is damaged or of another data set: a label is out of range")
        parts.append(records)
    records = torch.cat(parts)
    images = records[:, len(classes) :].reshape(-1, *_IMAGE_SHAPE)
    return ImageSet(images.float().div_(255), records[:, column])
