"""A folder with one subfolder of image files for each class."""

import copy
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.data import Dataset

from robustkernels._utils.files import Location
from robustkernels.data.classes import class_order, labels_of, listed
from robustkernels.data.decoding import decode, is_image
from robustkernels.data.fingerprint import digest
from robustkernels.data.limits import LARGEST_SIZE

_SPLIT = re.compile(r"(.*[\W_])?(train(ing)?|test(ing)?|val(id(ation)?)?|eval|dev)(_?set|\d*)")


class ImageFolder(Dataset[tuple[Tensor, int]]):
    """Decodes each image when it is asked for, to ``[C, H, W]`` in [0, 1].

    Args:
        folder: holds a subfolder for each class. Files that are not images are left out, with a
            warning that counts them.
        grey: one channel, not RGB.
        size: resize the largest central square to this many pixels. Without it, all images must be
            as large as the first.
        classes: how the subfolders are numbered: ``"sorted"`` by name, as in torchvision;
            ``"numeric"``, by the number in each name; or a list of the names in the labels' order.
            By default they are sorted, and an evaluation matches them to the model's class names.

    Attributes:
        classes: the name of each label.
        files: the path and the label of each image.
        left_out: the paths of the other files.
    """

    def __init__(
        self,
        folder: Location,
        *,
        grey: bool | None = None,
        size: int | None = None,
        classes: str | Sequence[str] | None = None,
    ) -> None:
        root = Path(folder).expanduser()
        if not root.is_dir():
            raise FileNotFoundError(f"ImageFolder: {root} is not a folder")
        entries = _shown(root)
        names = sorted(path.name for path in entries if path.is_dir())
        if classes is None:
            _check_not_splits(root, names)
        self.classes, self.has_given_order = class_order(names, classes), classes is not None
        self.left_out = [path for path in entries if not path.is_dir()]
        images: dict[str, list[Path]] = {}
        for name in names:
            for path in _walk(root / name, {root.resolve()}):
                is_read = path.is_file() and is_image(path)
                (images.setdefault(name, []) if is_read else self.left_out).append(path)
        if not images:
            raise ValueError(f"ImageFolder: {root} has no images in subfolders, one for each class")
        labels = zip(images, labels_of(list(images), self.classes), strict=True)
        self.files = [(path, label) for name, label in labels for path in images[name]]
        self._set_preprocessing(grey, size)
        if self.left_out:
            warnings.warn(
                f"{root}: left out {len(self.left_out):,} file(s), as not images in a class's "
                f"subfolder: {listed([path.relative_to(root) for path in self.left_out], 3)}",
                stacklevel=2,
            )

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        image = decode(path, bool(self.grey), self.size)
        if image.shape != self._shape:
            raise ValueError(
                f"ImageFolder: {path} has shape {list(image.shape)}, but {self.files[0][0]} has "
                f"{list(self._shape)}; give a size (--size)"
            )
        return image, label

    @property
    def class_names(self) -> list[str]:
        """The same as ``classes``, which is torchvision's word."""
        return self.classes

    @property
    def preprocessing(self) -> dict[str, Any]:
        """How the files are read, for a checkpoint to keep."""
        return {"grey": bool(self.grey), "size": self.size, "shape": list(self._shape)}

    def read_as(self, preprocessing: Mapping[str, Any]) -> "ImageFolder":
        """The same files, read as a model's own were, but for a ``grey`` or ``size`` given here.

        Args:
            preprocessing: the record of the folder that the model was trained on.
        """
        folder = copy.copy(self)
        grey = preprocessing.get("grey") if self.grey is None else self.grey
        folder._set_preprocessing(grey, self.size or preprocessing.get("size"))
        return folder

    def fingerprint(self) -> str:
        """A digest of every file's content and label, and of how they are read."""
        files = ((label, path.read_bytes()) for path, label in self.files)
        return digest(chain([self.preprocessing], chain.from_iterable(files)))

    def _set_preprocessing(self, grey: bool | None, size: int | None) -> None:
        if size is not None and not 1 <= size <= LARGEST_SIZE:
            raise ValueError(f"ImageFolder: size must be from 1 to {LARGEST_SIZE}, got {size}")
        self.grey, self.size = grey, size
        self._shape = decode(self.files[0][0], bool(grey), size).shape


def _shown(folder: Path) -> list[Path]:
    # Unpacking a zip file from macOS leaves __MACOSX, which would renumber the classes.
    hidden = (".", "__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
    paths = sorted(folder.iterdir())
    return [path for path in paths if not path.name.startswith(hidden) or _is_dotted_image(path)]


def _is_dotted_image(path: Path) -> bool:
    """Such as .5x.png. The files that start with ._ are macOS's notes on other files."""
    return bool(path.suffix) and path.name[:2] != "._" and path.is_file() and is_image(path)


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Follows links, but to no folder twice."""
    if (real := folder.resolve()) not in seen:
        seen.add(real)
        for path in _shown(folder):
            yield from _walk(path, seen) if path.is_dir() else [path]


def _check_not_splits(root: Path, names: Sequence[str]) -> None:
    """A class may be named train or bullet_train, so the name alone is not enough."""
    splits = [name for name in names if _SPLIT.fullmatch(name.lower())]
    inside = [{path.name for path in _shown(root / name) if path.is_dir()} for name in splits]
    are_all = len(splits) == len(names)
    if (len(splits) > 1 and (are_all or any(inside))) or (are_all and any(inside)):
        raise ValueError(
            f"ImageFolder: {root} holds the parts of a data set ({listed(splits)}), not classes: "
            f"name one, such as {root / splits[0]}. If they are classes, pass --classes sorted"
        )
