"""MNIST and Fashion-MNIST, each read from its four IDX files."""

import gzip
import math
import struct
import zlib
from pathlib import Path

import torch
from torch import Tensor

from robustkernels._utils.files import Location
from robustkernels.data.image_set import ImageSet, Splits
from robustkernels.data.limits import MOST_FILE_BYTES, check_file_size

_IMAGE_SHAPE = (28, 28)
_CLASS_NAMES = {
    "MNIST": list("0123456789"),
    "FashionMNIST": [
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ],
}
_IDX_BYTES = 0x0800  # an IDX file starts with this plus its number of dimensions
# The two sets' files have the same names and sizes. The CRC-32 of the labels tells them apart.
_OWNERS = {
    0xBA07E8EF: "MNIST",
    0xEE8604D9: "MNIST",
    0x2ED6E46A: "FashionMNIST",
    0x242BC73F: "FashionMNIST",
}


def load_mnist(folder: Location) -> Splits:
    """LeCun, Cortes and Burges' MNIST, 1x28x28 in [0, 1].

    Args:
        folder: holds the publisher's four files, gzipped or unpacked, either directly or where
            torchvision puts them (``MNIST/raw``).
    """
    return _load(folder, "MNIST")


def load_fashion_mnist(folder: Location) -> Splits:
    """Xiao, Rasul and Vollgraf's Fashion-MNIST, 1x28x28 in [0, 1].

    Args:
        folder: as for ``load_mnist``, but with ``FashionMNIST/raw``.
    """
    return _load(folder, "FashionMNIST")


def _load(folder: Location, subfolder: str) -> Splits:
    root = Path(folder).expanduser()
    if not root.is_dir():
        raise FileNotFoundError(f"{root} is not a folder")
    return Splits(_read_set(root, subfolder, "train"), _read_set(root, subfolder, "t10k"))


def _read_set(root: Path, subfolder: str, prefix: str) -> ImageSet:
    image_file = _find(root, subfolder, f"{prefix}-images-idx3-ubyte")
    label_file = _find(root, subfolder, f"{prefix}-labels-idx1-ubyte")
    images = _read_idx(image_file, "28x28 images", _IMAGE_SHAPE)
    labels = _read_idx(label_file, "labels", ())
    if len(images) != len(labels):
        raise ValueError(
            f"{image_file} has {len(images)} images but {label_file} has {len(labels)} labels"
        )
    if (largest := int(labels.max())) >= len(_CLASS_NAMES[subfolder]):
        raise ValueError(f"{label_file} has the label {largest}, and the last is 9")
    if (owner := _OWNERS.get(zlib.crc32(labels.numpy().tobytes()), subfolder)) != subfolder:
        raise ValueError(f"{label_file} belongs to {owner}, not to {subfolder}")
    return ImageSet(images.unsqueeze(1) / 255, labels, _CLASS_NAMES[subfolder])


def _find(root: Path, subfolder: str, name: str) -> Path:
    for folder in (root / subfolder / "raw", root / "raw", root):
        for path in (folder / name, folder / f"{name}.gz"):
            if path.is_file():
                return path
    raise FileNotFoundError(f"no {name} or {name}.gz in {root} or its {subfolder}/raw")


def _read_idx(path: Path, content: str, item_shape: tuple[int, ...]) -> Tensor:
    header = struct.Struct(f">{2 + len(item_shape)}I")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            raw = file.read(MOST_FILE_BYTES + 1)
        check_file_size(path, len(raw))
        magic, count, *shape = header.unpack_from(raw)
    except (gzip.BadGzipFile, EOFError, zlib.error, struct.error) as error:
        raise ValueError(f"{path} is truncated or damaged: {error}") from error
    if magic != _IDX_BYTES + 1 + len(item_shape) or tuple(shape) != item_shape or count == 0:
        raise ValueError(f"{path} is not an IDX file of {content}")
    size = header.size + count * math.prod(item_shape)
    if len(raw) != size:
        raise ValueError(
            f"{path} is truncated or damaged: "
            f"it has {len(raw)} bytes, and its header calls for {size}"
        )
    values = torch.frombuffer(bytearray(raw), dtype=torch.uint8, offset=header.size)
    return values.view(count, *item_shape)
