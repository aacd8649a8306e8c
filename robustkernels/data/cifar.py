"""CIFAR-10 and CIFAR-100, read from their binary or Python version, unpacked or not."""

import gzip
import math
import tarfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import torch
from torch import Tensor

from robustkernels._utils.files import Location
from robustkernels.data.cifar_pickle import pickled_records
from robustkernels.data.image_set import ImageSet, Splits
from robustkernels.data.limits import check_file_size

_IMAGE_SHAPE = (3, 32, 32)
_PIXELS = math.prod(_IMAGE_SHAPE)
_BINARY = ".bin"


@dataclass(frozen=True)
class _Cifar:
    name: str
    parts: tuple[str, ...]  # The test set is last.
    classes: Mapping[str, int]  # By the labelling's key, in the order of a binary record.
    binary_folder: str
    python_folder: str
    class_names: tuple[str, ...] | None = None


_CIFAR10 = _Cifar(
    "cifar-10",
    (*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"),
    {"labels": 10},
    "cifar-10-batches-bin",
    "cifar-10-batches-py",
    ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"),
)
_CIFAR100 = _Cifar(
    "cifar-100",
    ("train", "test"),
    {"coarse_labels": 20, "fine_labels": 100},
    "cifar-100-binary",
    "cifar-100-python",
)


def load_cifar10(folder: Location) -> Splits:
    """Krizhevsky's CIFAR-10, 3x32x32 in [0, 1].

    Args:
        folder: holds the publisher's archive, the folder that it unpacks to, or that one's files.
    """
    return _load(_CIFAR10, folder, column=0)


def load_cifar100(folder: Location, *, coarse: bool = False) -> Splits:
    """Krizhevsky's CIFAR-100, 3x32x32 in [0, 1].

    Args:
        folder: as for ``load_cifar10``.
        coarse: label the images with the 20 superclasses.
    """
    return _load(_CIFAR100, folder, column=0 if coarse else 1)


def _load(cifar: _Cifar, folder: Location, column: int) -> Splits:
    files = _files(cifar, Path(folder).expanduser())
    records = {path.stem: _records(cifar, path, raw) for path, raw in files}
    *train, test = (records[part] for part in cifar.parts)

    def image_set(rows: Tensor) -> ImageSet:
        images = rows[:, -_PIXELS:].reshape(-1, *_IMAGE_SHAPE)
        return ImageSet(images.float().div_(255), rows[:, column], cifar.class_names)

    return Splits(image_set(torch.cat(train)), image_set(test))


def _files(cifar: _Cifar, root: Path) -> Iterator[tuple[Path, bytes]]:
    """Each part's path and content, from the first version that is all there."""
    binary = [part + _BINARY for part in cifar.parts]
    layouts = [
        [folder / name for name in names]
        for names, subfolder in ((binary, cifar.binary_folder), (cifar.parts, cifar.python_folder))
        for folder in (root / subfolder, root)
    ]
    fullest = max(layouts, key=lambda paths: sum(path.is_file() for path in paths))
    missing = [path for path in fullest if not path.is_file()]
    if not missing:
        return ((path, path.read_bytes()) for path in fullest)
    for version, names in (("binary", binary), ("python", list(cifar.parts))):
        if (archive := root / f"{cifar.name}-{version}.tar.gz").is_file():
            return _members(archive, names)
    if missing != fullest:
        raise FileNotFoundError(f"no {missing[0].name} in {missing[0].parent}")
    raise FileNotFoundError(
        f"no {binary[0]} or {cifar.parts[0]} in {root}, its {cifar.binary_folder} or its "
        f"{cifar.python_folder}, and no {cifar.name}-binary.tar.gz or {cifar.name}-python.tar.gz"
    )


def _members(archive: Path, names: list[str]) -> Iterator[tuple[Path, bytes]]:
    """Nothing is unpacked to disk, so the folder may be read-only."""
    missing = set(names)
    try:
        with gzip.open(archive) as stream, tarfile.open(fileobj=stream, mode="r:") as tar:
            for member in tar:
                name = PurePosixPath(member.name).name
                check_file_size(archive / name, member.size)
                if name in missing and member.isfile() and (file := tar.extractfile(member)):
                    missing.remove(name)
                    yield archive / name, file.read()
            stream.read()  # gzip compares its checksum only at the end.
    except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise ValueError(f"{archive} is truncated or damaged: {error}") from error
    if missing:
        raise ValueError(f"{archive} holds no {min(missing)}")


def _records(cifar: _Cifar, path: Path, raw: bytes) -> Tensor:
    """A record is one byte for each labelling, and then the pixels."""
    labellings = len(cifar.classes)
    try:
        if path.suffix == _BINARY:
            records = _binary_records(raw, labellings + _PIXELS)
        else:
            records = pickled_records(raw, list(cifar.classes), _PIXELS)
    except ValueError as error:
        raise ValueError(f"{path} is truncated or of another data set: {error}") from error
    if (records[:, :labellings] >= torch.tensor(list(cifar.classes.values()))).any():
        raise ValueError(f"{path} is damaged or of another data set: a label is out of range")
    return records


def _binary_records(raw: bytes, size: int) -> Tensor:
    if not raw or len(raw) % size:
        raise ValueError(f"{len(raw)} bytes are not records of {size}")
    return torch.frombuffer(bytearray(raw), dtype=torch.uint8).view(-1, size)
