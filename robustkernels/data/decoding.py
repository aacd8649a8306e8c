"""Turns image files into tensors in [0, 1], as a viewer would show them."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

# Pillow only recognises these formats, or hands them to another program.
_NOT_DECODED = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")
_ORIENTATION = 0x0112
_UPRIGHT = {2: "FLIP_LEFT_RIGHT", 3: "ROTATE_180", 4: "FLIP_TOP_BOTTOM", 5: "TRANSPOSE"}
_UPRIGHT |= {6: "ROTATE_270", 7: "TRANSVERSE", 8: "ROTATE_90"}
_FAINT = 15  # A contrast, of 255.


def is_image(path: Path) -> bool:
    """By its suffix or, if it has none, by its content."""
    from PIL import Image

    if path.suffix:
        return Image.registered_extensions().get(path.suffix.lower()) in _formats()
    try:
        Image.open(path, formats=_formats()).close()
    except OSError:
        return False
    return True


def decode(path: Path, grey: bool, size: int | None) -> Tensor:
    """``[1 or 3, H, W]``. With ``size``, the largest central square, resized."""
    from PIL import Image

    try:
        with Image.open(path, formats=_formats()) as file:
            if size:  # A large JPEG decodes several times faster at a reduced scale.
                file.draft(None, (2 * size, 2 * size))
            file.load()
            return preprocess(file, grey, size)
    except Exception as error:  # Each of Pillow's decoders fails in its own way.
        raise ValueError(f"cannot decode {path}: {error}") from error


def preprocess(image: Any, grey: bool, size: int | None) -> Tensor:
    from PIL import Image, ImageOps

    turn = _UPRIGHT.get(_orientation(image))
    if image.mode.startswith(("I", "F")):  # Pillow would clip these to 8 bits, not scale them.
        image, white = Image.fromarray(_deep_pixels(image)), 1
    else:
        image, white = _opaque(image).convert("RGB"), 255
        image = image.convert("L") if grey else image
    image = image.transpose(Image.Transpose[turn]) if turn else image
    image = ImageOps.fit(image, (size, size)) if size else image
    pixels = torch.tensor(np.atleast_3d(np.asarray(image))).permute(2, 0, 1)
    return (pixels.expand(1 if grey else 3, -1, -1).contiguous() / white).clamp_(0, 1)


def _formats() -> list[str]:
    from PIL import Image

    Image.init()
    return [name for name in Image.ID if name not in _NOT_DECODED]


def _orientation(image: Any) -> Any:
    try:
        return image.getexif().get(_ORIENTATION)
    except Exception:  # Damaged EXIF data fails in many ways, and the pixels are still good.
        return None


def _deep_pixels(image: Any) -> Any:
    if image.mode == "I" and image.format not in ("PNG", "PPM"):
        raise ValueError("its pixels are signed or 32-bit integers, which have no known white")
    pixels = np.asarray(image, np.float32) / np.float32(1 if image.mode == "F" else 65535)
    if not 0 <= pixels.min() <= pixels.max() <= 1:
        raise ValueError(f"its pixels are floats from {pixels.min()} to {pixels.max()}, not 0 to 1")
    return pixels


def _opaque(image: Any) -> Any:
    """On white, or on black if nothing would show on white."""
    from PIL import Image

    if not image.has_transparency_data:
        return image
    layer = image.convert("RGBA")
    on_white, on_black = (
        Image.alpha_composite(Image.new("RGBA", image.size, colour), layer).convert("RGB")
        for colour in ("white", "black")
    )
    only_on_black = 255 - np.asarray(on_white).min() <= _FAINT < np.asarray(on_black).max()
    return on_black if only_on_black else on_white
