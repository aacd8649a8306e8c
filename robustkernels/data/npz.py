"""Inputs and labels in NumPy's .npz format."""

import io
import math
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from robustkernels._utils.checks import check_choice
from robustkernels._utils.files import Location, replacing
from robustkernels.data.conversion import INPUT_KEYS, LABEL_KEYS, pick_key
from robustkernels.data.image_set import ImageSet
from robustkernels.data.limits import MOST_ARRAY_VALUES

LAYOUTS = ("as-is", "nhwc", "nhw")
EXAMPLES_KIND = "robustkernels file of adversarial examples"
_ARRAYS_KIND = "robustkernels file of arrays"
_CHANNELS = (1, 3, 4)


def load_npz(path: Location, *, layout: str | None = None) -> ImageSet:
    """The arrays ``x`` and ``y`` of an .npz file. Bytes are divided by 255.

    Args:
        path: the file. Its arrays may have other usual names, such as ``images`` and ``labels``.
        layout: ``"nhwc"`` moves the channels of ``[N, H, W, C]`` to the front, ``"nhw"`` adds one
            channel, and ``"as-is"`` does neither. It is needed where the channels seem to be last.
    """
    check_choice("load_npz", "layout", layout, (None, *LAYOUTS))
    source = Path(path).expanduser()
    try:
        with source.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            x, y = _read(arrays, "x", INPUT_KEYS), _read(arrays, "y", LABEL_KEYS)
        data = ImageSet(_laid_out(x, layout), y)
        if len(data) and int(data.labels.min()) < 0:
            raise ValueError(f"labels are class indices from 0, not {int(data.labels.min())}")
        return data
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ValueError(f"{source} is not a whole .npz file: {error}") from error
    except (TypeError, ValueError) as error:
        raise ValueError(f"{source}: {error}") from error


def save_npz(path: Location, x: Any, y: Any, **others: Any) -> None:
    """Writes a file for ``load_npz``. Floats are kept, as rounding to bytes could undo an attack.

    Args:
        path: the file. One that this function did not write is never replaced.
        x: the inputs, as a tensor or an array.
        y: their labels.
        **others: further arrays, by name.
    """
    write_npz(path, _ARRAYS_KIND, x=x, y=y, **others)


def write_npz(path: Location, kind: str, **arrays: Any) -> None:
    with replacing(path, kind) as file:
        # A stream cannot be read back, which adding the comment takes.
        archive = file if file.readable() else io.BytesIO()
        np.savez(archive, **{name: _as_array(values) for name, values in arrays.items()})
        with zipfile.ZipFile(archive, "a") as reopened:
            reopened.comment = kind.encode()
        if isinstance(archive, io.BytesIO):
            file.write(archive.getbuffer())


def layout_hint(shape: Sequence[int]) -> str:
    """For the end of an error about a sample of this shape, which a model cannot take."""
    if _seems_channels_last(shape):
        return ". The channels seem to be last: move them to the front (--layout nhwc)"
    return ". Grey images need a channel: x[:, None] (--layout nhw)" if len(shape) == 2 else ""


def _seems_channels_last(shape: Sequence[int]) -> bool:
    return len(shape) == 3 and shape[2] in _CHANNELS and min(shape[:2]) > max(_CHANNELS)


def _as_array(values: Any) -> Any:
    if not isinstance(values, Tensor):
        return np.asarray(values)
    is_half = values.dtype in (torch.float16, torch.bfloat16)
    return (values.float() if is_half else values).numpy(force=True)


def _read(arrays: Any, name: str, usual: Sequence[str]) -> Any:
    name = name if name in arrays else pick_key(arrays, usual)
    with arrays.zip.open(f"{name}.npy" if f"{name}.npy" in arrays.zip.namelist() else name) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = header(file)
    if dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold numbers, not {dtype}")
    if math.prod(shape) > MOST_ARRAY_VALUES:
        raise ValueError(
            f"{name} has shape {list(shape)}, over the limit of {MOST_ARRAY_VALUES:,} values; "
            "use a folder of images or a Dataset"
        )
    return arrays[name]


def _laid_out(x: Any, layout: str | None) -> Any:
    dimensions = {"nhwc": 4, "nhw": 3}.get(layout or "", max(x.ndim, 2))
    if x.ndim != dimensions:
        raise ValueError(f"x must have {dimensions} dimensions, not the shape {list(x.shape)}")
    if layout is None and _seems_channels_last(x.shape[1:]):
        raise ValueError(
            f"x has shape {list(x.shape)}, so its channels seem to be last, and PyTorch models "
            "take them first. To move them, pass --layout nhwc (layout='nhwc'); else --layout as-is"
        )
    return x.transpose(0, 3, 1, 2) if layout == "nhwc" else x[:, None] if layout == "nhw" else x
