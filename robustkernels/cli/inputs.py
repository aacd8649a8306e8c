"""The arguments that name a model, data, a threat model and a device, which commands share."""

import argparse
import math
import os
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustkernels._utils.imports import import_named, is_import_name
from robustkernels._utils.modules import unwrap_model
from robustkernels.data import NAMES, DataSource, ImageFolder, ImageSet, load_named, load_npz
from robustkernels.data.classes import ORDERS, preprocessing_of
from robustkernels.data.npz import LAYOUTS, layout_hint
from robustkernels.engine.classifier import Classifier
from robustkernels.models import load_checkpoint, load_weights

Values = list[float] | Path


def number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        return float(Fraction(text) if "/" in text else _finite(float(text)))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0.3 or 8/255") from None


def _finite(value: float) -> float:
    if not math.isfinite(value):
        raise ValueError(value)
    return value


def values(text: str) -> Values:
    """Numbers between commas, or an .npy file."""
    if text.lower().endswith(".npy"):
        return Path(text).expanduser()
    return [number(part) for part in text.strip("[](), ").split(",")]


def bound(text: str) -> Values | None:
    """None is an open side."""
    return None if text.lower().lstrip("+-") in ("none", "inf") else values(text)


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"--seed must be from 0 to 2**64 - 1, got {text}")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], help="default: a GPU if there is one")


def add_device_and_seed(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--seed", type=seed, default=0, help="default: 0")


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint, or module:function that returns an nn.Module")
    add(
        "--weights", type=Path, metavar="FILE", help="for module:function: safetensors, .pt or .pth"
    )
    add("--weights-key", metavar="KEY", help="which state dict, if that file holds several")


def add_model_and_data(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("--data", required=True, help=f"{', '.join(NAMES)}, an image folder, or an .npz of x and y")
    add("--data-dir", type=Path, metavar="DIR", help="the folder that holds a named data set")
    add("--download", action="store_true", help="fetch a named data set that is not in --data-dir")
    add("--split", choices=["train", "test"], help="of a named data set; default: test")
    add("--grey", action="store_true", help="read an image folder as one channel, not RGB")
    add("--size", type=count, help="resize a folder's images to this; default: as in training")
    add("--classes", help="the folders' order: sorted, numeric, NAME,NAME,... or a file of names")
    add("--layout", choices=LAYOUTS, help="of the x in an .npz: nhwc and nhw are made nchw")
    add("--limit", type=count, metavar="N", help="the first N images; of a folder, N evenly")
    add("--batch-size", type=count, default=256, metavar="N", help="default: 256")
    add("--quiet", action="store_true", help="show no progress bar")
    add_device_and_seed(parser)


def add_threat(parser: argparse.ArgumentParser) -> None:
    add, each = parser.add_argument, "one for each channel or feature, or an .npy file"
    text = f"default: 0 1. A side is none, a number, or with commas {each}"
    add("--bounds", type=bound, nargs=2, default=([0], [1]), metavar=("LOW", "HIGH"), help=text)
    add("--scale", type=values, nargs="+", help=f"multiplies eps: {each}")
    add("--mask", type=values, nargs="+", help=f"0 where nothing may change, else 1: {each}")
    add("--levels", type=count, metavar="N", help="examples take N values: 256 for 8-bit images")


def read_threat(arguments: argparse.Namespace, shape: Sequence[int]) -> dict[str, Any]:
    """``bounds``, and those of ``mask``, ``scale`` and ``levels`` that were given.

    Args:
        arguments: with the flags of ``add_threat``.
        shape: of one sample.
    """
    sides = [side and per_feature("--bounds", [side], shape) for side in arguments.bounds]
    threat: dict[str, Any] = {
        "bounds": tuple(s.item() if s is not None and s.numel() == 1 else s for s in sides)
    }
    for name in ("mask", "scale"):
        if given := getattr(arguments, name):
            threat[name] = per_feature(f"--{name}", given, shape).float()
    return threat | ({"levels": arguments.levels} if arguments.levels else {})


def per_feature(flag: str, given: Sequence[Values], shape: Sequence[int]) -> Tensor:
    """What ``values`` parsed, as a tensor that broadcasts to one sample of this shape."""
    parts = [_read_npy(part) if isinstance(part, Path) else np.array(part) for part in given]
    found = torch.from_numpy(np.concatenate(parts).astype("f8"))
    if found.ndim > 1:
        return found
    if len(found) in (1, shape[0]):
        return found.view(-1, *[1] * (len(shape) - 1))
    if len(found) == math.prod(shape):
        return found.view(*shape)
    raise ValueError(
        f"{flag} has {len(found)} values, and a sample has shape {list(shape)}: "
        "give one, or one for each channel or feature"
    )


def _read_npy(path: Path) -> Any:
    try:  # Mapped, so a header that claims more than the file holds allocates nothing.
        return np.atleast_1d(np.lib.format.open_memmap(path, "r").astype("f8"))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is not a whole .npy file of numbers: {error}") from error


def read_device(arguments: argparse.Namespace) -> torch.device:
    if arguments.device == "cpu":
        return torch.device("cpu")
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))  # Set by torchrun.
    if gpus >= processes:
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    if arguments.device is None:
        return torch.device("cpu")
    found = f"{gpus} for the {processes} processes, which each need a GPU" if gpus else "no GPU"
    raise ValueError(f"--device cuda: torch finds {found}")


def read_model_and_data(
    arguments: argparse.Namespace,
) -> tuple[nn.Module, DataSource, dict[str, Any]]:
    """The model on its device, the data as that model knows it, and the threat's keywords."""
    device, model = read_device(arguments), read_model(arguments)
    data = read_data(arguments, preprocessing_of(model))
    image, order = data[0][0], _read_classes(arguments.classes)
    if order:
        vars(unwrap_model(model))["class_names"] = None if isinstance(order, str) else order
    outputs = check_fits(model.to(device).eval(), image.to(device), arguments.data)
    source, threat = (
        DataSource(data).matched_to(model, outputs),
        read_threat(arguments, image.shape),
    )
    if isinstance(upper := threat["bounds"][1], float) and upper == 255 and image.max() <= 1:
        largest = data.images.max() if isinstance(data, ImageSet) else 1
        if largest <= 1:
            raise ValueError(
                f"--bounds end at 255, but {arguments.data} is read into [0, 1], as all bytes are. "
                "For a model of 0 to 255, put rk.models.Normalize(0, 1 / 255) in front of it"
            )
    limit = min(arguments.limit or len(data), len(data))
    # A folder is in the order of its classes, so its first images would all be of one.
    span = limit if isinstance(data, ImageSet) else len(data)
    rows = torch.arange(limit) * span // limit
    return model, source if limit == len(data) else source.subset(rows), threat


def check_fits(model: nn.Module, image: Tensor, data: str) -> int:
    """Returns the number of classes that the model gives for such an image."""
    try:
        with Classifier(model).lent() as classifier:
            classifier.predict(torch.stack([image] * 2))
    except Exception as error:
        raise ValueError(
            f"the model fails on the images of {data}, which are {image.dtype} of shape "
            f"{list(image.shape)}: {error}{layout_hint(image.shape)}"
        ) from error
    return classifier.classes


def read_model(arguments: argparse.Namespace) -> nn.Module:
    model, key = own_model(arguments.model), getattr(arguments, "weights_key", None)
    if key and not arguments.weights:
        raise ValueError("--weights-key needs --weights")
    if model is not None:
        return load_weights(model, arguments.weights, key=key) if arguments.weights else model
    if arguments.weights:
        raise ValueError("--weights is for module:function; a checkpoint holds its own")
    return load_checkpoint(arguments.model).model


def load_object(text: str) -> Any:
    """The function or class that ``module:name`` names."""
    if not is_import_name(text):
        raise ValueError(f"{text!r} is not module:name, such as nets:make for make in nets.py")
    return import_named(text)


def own_model(text: str) -> nn.Module | None:
    """What ``module:function`` returns, or None if the text has another form."""
    if not is_import_name(text):
        return None
    make = load_object(text)
    try:
        model = make if isinstance(make, nn.Module) else make()
    except Exception as error:
        raise ValueError(f"{text}() failed: {type(error).__name__}: {error}") from error
    if not isinstance(model, nn.Module):
        raise ValueError(f"{text} returned a {type(model).__name__}, not an nn.Module")
    return model


def read_data(
    arguments: argparse.Namespace, preprocessing: dict[str, Any] | None = None
) -> ImageSet | ImageFolder:
    """A set that is not empty. A folder is read by the flags, and else by ``preprocessing``."""
    name, path = arguments.data, Path(arguments.data).expanduser()
    is_folder, layout = name not in NAMES and path.is_dir(), getattr(arguments, "layout", None)
    if (arguments.grey or arguments.size) and not is_folder:
        raise ValueError("--grey and --size are for an image folder")
    if layout and (is_folder or name in NAMES):
        raise ValueError("--layout is for an .npz file")
    if name in NAMES:
        if name != "digits" and arguments.data_dir is None:
            raise ValueError(f"--data {name} needs --data-dir, the folder that holds its files")
        download, progress = bool(arguments.download), not arguments.quiet
        splits = load_named(name, arguments.data_dir, download=download, progress=progress)
        return splits.train if arguments.split == "train" else splits.test
    if arguments.data_dir or arguments.split or arguments.download:
        raise ValueError(
            f"--download, --data-dir and --split are for a named data set: {', '.join(NAMES)}"
        )
    if is_folder:
        order = _read_classes(getattr(arguments, "classes", None))
        folder = ImageFolder(path, grey=arguments.grey or None, size=arguments.size, classes=order)
        return folder.read_as(preprocessing) if preprocessing else folder
    if path.suffix.lower() != ".npz":
        raise ValueError(
            f"--data {name} is not a folder, an .npz file or one of {', '.join(NAMES)}"
        )
    if not len(data := load_npz(path, layout=layout)):
        raise ValueError(f"{name} holds no images")
    return data


def _read_classes(text: str | None) -> str | list[str] | None:
    if text is None or text in ORDERS:
        return text
    if not os.path.isfile(path := os.path.expanduser(text)):
        if "," not in text:
            raise ValueError(f"--classes {text} is not a file, NAME,NAME,... or one of {ORDERS}")
        return [name.strip() for name in text.split(",")]
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeError as error:
        raise ValueError(f"--classes {text} is not UTF-8 text: {error}") from error
    if not (names := [line.strip() for line in lines if line.strip()]):
        raise ValueError(f"--classes {text} is empty: write one name on each line")
    return names
