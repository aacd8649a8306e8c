"""The arguments that name a model, data and a device, which several commands share."""

import argparse
import importlib
import os
import re
import sys
from fractions import Fraction
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, Subset

from robustkernels.data import NAMES, ImageFolder, ImageSet, load_named, load_npz
from robustkernels.engine.outputs import checked_scores
from robustkernels.models import load_checkpoint, load_weights


def number(text: str) -> float:
    """A decimal, or a fraction such as 8/255."""
    try:
        return float(Fraction(text))
    except (ValueError, ZeroDivisionError, OverflowError):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number such as 0.3 or 8/255") from None


def count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def seed(text: str) -> int:
    if not text.isdecimal() or int(text) >= 2**64:
        raise argparse.ArgumentTypeError(f"--seed must be from 0 to 2**64 - 1, got {text}")
    return int(text)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="default: cpu")


def add_device_and_seed(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    parser.add_argument("--seed", type=seed, default=0, help="default: 0")


def add_model(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a checkpoint, or module:function that returns an nn.Module")
    add("--weights", type=Path, metavar="FILE", help="safetensors weights for module:function")


def add_model_and_data(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    add = parser.add_argument
    add("--data", required=True, help=f"{', '.join(NAMES)}, an image folder, or an .npz of x and y")
    add("--data-dir", type=Path, metavar="DIR", help="the folder that holds a named data set")
    add("--download", action="store_true", help="fetch a named data set that is not in --data-dir")
    add("--split", choices=["train", "test"], help="of a named data set; default: test")
    add("--grey", action="store_true", help="read an image folder as one channel, not RGB")
    add("--size", type=count, help="resize the central square of an image folder's images to this")
    add(
        "--limit",
        type=count,
        metavar="N",
        help="the first N images; of a folder, N evenly",
    )
    add(
        "--bounds",
        type=number,
        nargs=2,
        default=(0, 1),
        metavar=("LOW", "HIGH"),
        help="default: 0 1",
    )
    add("--batch-size", type=count, default=256, metavar="N", help="default: 256")
    add("--quiet", action="store_true", help="show no progress bar")
    add_device_and_seed(parser)


def read_device(arguments: argparse.Namespace) -> torch.device:
    if arguments.device == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ValueError("--device cuda: torch finds no GPU")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))  # Set by torchrun.


def read_model_and_data(arguments: argparse.Namespace) -> tuple[nn.Module, Dataset[Any]]:
    device, model, data = read_device(arguments), read_model(arguments), read_data(arguments)
    if not len(data):
        raise ValueError(f"{arguments.data} holds no images")
    model.to(device).eval()
    output = check_fits(model, data[0][0].to(device), arguments.data)
    if isinstance(data, ImageFolder):
        classes = checked_scores(arguments.model, output, 2).shape[1]
        if classes != len(data.classes):  # A missing one would shift the labels of all after it.
            raise ValueError(
                f"the model has {classes} classes, but {arguments.data} has {len(data.classes)} "
                "subfolders. They are numbered in sorted order, so each class needs one, even if "
                "it is empty"
            )
    if arguments.limit is None or arguments.limit >= len(data):
        return model, data
    if isinstance(data, ImageSet):
        return model, ImageSet(*data[: arguments.limit])
    # A folder is in the order of its classes, so its first images would all be of one.
    return model, Subset(data, [n * len(data) // arguments.limit for n in range(arguments.limit)])


def check_fits(model: nn.Module, image: torch.Tensor, data: str) -> object:
    """Returns the model's output for two such images."""
    try:
        with torch.no_grad():
            return model(torch.stack([image] * 2))
    except RuntimeError as error:
        raise ValueError(
            f"the model fails on the images of {data}, which are {image.dtype} of shape "
            f"{list(image.shape)}: {error}"
        ) from error


def check_outputs(*paths: Path | None) -> None:
    """Before the work, not after it."""
    for path in filter(None, paths):
        if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
            raise ValueError(f"cannot write {path}: name a file in a folder that can be written to")


def read_model(arguments: argparse.Namespace) -> nn.Module:
    model = own_model(arguments.model)
    if model is not None:
        return load_weights(model, arguments.weights) if arguments.weights else model
    if arguments.weights:
        raise ValueError("--weights is for module:function; a checkpoint holds its own")
    return load_checkpoint(arguments.model).model


def own_model(text: str) -> nn.Module | None:
    """What ``module:function`` returns, or None if the text has another form."""
    named = re.fullmatch(r"([\w.]+):(\w+)", text)
    if not named:
        return None
    if os.getcwd() not in sys.path:  # As under `python -m`.
        sys.path.insert(0, os.getcwd())
    function = getattr(importlib.import_module(named[1]), named[2], None)
    if not callable(function):
        raise ValueError(f"the module {named[1]} has no function {named[2]}")
    model = function()
    if not isinstance(model, nn.Module):
        raise ValueError(f"{text} returned a {type(model).__name__}, not an nn.Module")
    return model


def read_data(arguments: argparse.Namespace) -> ImageSet | ImageFolder:
    name, path = arguments.data, Path(arguments.data).expanduser()
    is_folder = name not in NAMES and path.is_dir()
    if (arguments.grey or arguments.size) and not is_folder:
        raise ValueError("--grey and --size are for an image folder")
    if name in NAMES:
        if name != "digits" and arguments.data_dir is None:
            raise ValueError(f"--data {name} needs --data-dir, the folder that holds its files")
        download, progress = bool(arguments.download), not arguments.quiet
        splits = load_named(name, arguments.data_dir, download=download, progress=progress)
        return getattr(splits, arguments.split or "test")
    if arguments.data_dir or arguments.split or arguments.download:
        raise ValueError(
            f"--download, --data-dir and --split are for a named data set: {', '.join(NAMES)}"
        )
    if is_folder:
        return ImageFolder(path, grey=arguments.grey, size=arguments.size)
    if path.suffix.lower() == ".npz":
        return load_npz(path)
    raise ValueError(f"--data {name} is not a folder, an .npz file or one of {', '.join(NAMES)}")
