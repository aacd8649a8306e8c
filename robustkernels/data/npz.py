"""Images and labels in NumPy's .npz format."""

import zipfile
import zlib
from pathlib import Path

import torch
from torch import Tensor

from robustkernels._utils.files import Location, replacing
from robustkernels.data.image_set import ImageSet


def load_npz(path: Location) -> ImageSet:
    """The arrays ``x``, laid out as the model takes them, and ``y``. Bytes are divided by 255."""
    import numpy as np

    source = Path(path).expanduser()
    try:
        with source.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            x, y = (torch.from_numpy(arrays[name]) for name in ("x", "y"))
    except KeyError as error:
        raise ValueError(f"{source} must hold arrays named x and y: {error.args[0]}") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, TypeError) as error:
        raise ValueError(f"{source} is not a whole .npz file of numbers: {error}") from error
    if x.dim() < 2 or not (x.is_floating_point() or x.dtype == torch.uint8):
        raise ValueError(
            f"{source}: x must be rows of floats or bytes, not {x.dtype} of shape {list(x.shape)}"
        )
    if y.shape[1:] == (1,):  # As Keras gives CIFAR's labels.
        y = y[:, 0]
    try:
        return ImageSet(x / 255 if x.dtype == torch.uint8 else x.float(), y)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source}: {error}") from error


def save_npz(path: Location, x: Tensor, y: Tensor, **others: Tensor) -> None:
    """For ``load_npz``. Floats are kept, as rounding to bytes could undo an attack."""
    import numpy as np

    tensors = {"x": x.to(torch.promote_types(x.dtype, torch.float32)), "y": y, **others}
    with replacing(path) as file:
        np.savez(file, **{name: tensor.numpy(force=True) for name, tensor in tensors.items()})  # type: ignore[arg-type]
