"""Checks a command's output paths before the work, not after it."""

import argparse
import os
from pathlib import Path

from robustkernels._utils.files import check_replaceable, is_same_file, is_stream

_INPUTS = (
    "model",
    "surrogate",
    "weights",
    "backbone",
    "data",
    "classes",
    "bounds",
    "mask",
    "scale",
)


def output_path(text: str) -> Path:
    return Path(text).expanduser()


def check_outputs(arguments: argparse.Namespace, **kinds: str) -> None:
    """An output may replace only an earlier output of its kind, and never a file in use.

    Args:
        arguments: of the command.
        **kinds: for each output's flag, the text that marks a file of its kind.
    """
    in_use = []
    for name in _INPUTS:
        value = getattr(arguments, name, None)
        for item in value if isinstance(value, list | tuple) else [value]:
            in_use += [(name, item)] if isinstance(item, str | Path) else []
    for name, kind in kinds.items():
        path, flag = getattr(arguments, name), f"--{name.replace('_', '-')}"
        if path is None or is_stream(path):
            continue
        for other, used in in_use:
            if is_same_file(path, used):
                raise ValueError(f"{flag} would overwrite {used}, which is also the {other}")
        folder = Path(os.path.realpath(path)).parent
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            raise ValueError(f"cannot write {path}: name a file in a folder that can be written to")
        check_replaceable(path, kind)
        in_use.append((f"file of {flag}", path))
