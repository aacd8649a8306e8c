"""A folder with one subfolder of image files for each class."""

from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from robustkernels._utils.files import Location

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")


class ImageFolder(Dataset[tuple[Tensor, int]]):
    """Decodes each image when it is asked for, to RGB or ``grey``, in [0, 1].

    Classes are numbered in the sorted order of the subfolders' names, as in torchvision. Hidden
    files and those that are not images are left out. With ``size``, the largest central square is
    resized to that many pixels; without it, all images must be as large as the first.
    """

    def __init__(self, folder: Location, *, grey: bool = False, size: int | None = None) -> None:
        root = Path(folder).expanduser()
        if not root.is_dir():
            raise FileNotFoundError(f"ImageFolder: {root} is not a folder")
        if size is not None and size < 1:
            raise ValueError(f"ImageFolder: size must be at least 1, got {size}")
        self.grey, self.size = grey, size
        self.classes = sorted(p.name for p in root.iterdir() if p.is_dir() and _is_shown(p, root))
        self.files = [
            (path, label)
            for label, name in enumerate(self.classes)
            for path in sorted((root / name).rglob("*"))
            if path.suffix.lower() in _SUFFIXES and path.is_file() and _is_shown(path, root)
        ]
        if not self.files:
            raise ValueError(f"ImageFolder: {root} has no images in subfolders, one for each class")
        self._shape = self._decode(self.files[0][0]).shape

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        path, label = self.files[index]
        image = self._decode(path)
        if image.shape != self._shape:
            raise ValueError(
                f"ImageFolder: {path} has shape {list(image.shape)}, but {self.files[0][0]} has "
                f"{list(self._shape)}; give a size"
            )
        return image, label

    def _decode(self, path: Path) -> Tensor:
        import numpy as np
        from PIL import Image, ImageOps

        try:
            with Image.open(path) as file:
                if file.mode.startswith(("I", "F")):  # Pillow would clip these, not scale them.
                    raise ValueError(f"ImageFolder: {path} has more than 8 bits a channel")
                if self.size:  # A large JPEG decodes several times faster at a reduced scale.
                    file.draft(None, (2 * self.size, 2 * self.size))
                image = ImageOps.exif_transpose(file).convert("L" if self.grey else "RGB")
        except OSError as error:
            raise ValueError(f"ImageFolder: cannot decode {path}: {error}") from error
        if self.size:
            image = ImageOps.fit(image, (self.size, self.size))
        return torch.tensor(np.atleast_3d(np.asarray(image))).permute(2, 0, 1).contiguous() / 255


def _is_shown(path: Path, root: Path) -> bool:
    # Unpacking a zip file from macOS leaves __MACOSX, which would renumber the classes.
    return not any(part.startswith((".", "__MACOSX")) for part in path.relative_to(root).parts)
