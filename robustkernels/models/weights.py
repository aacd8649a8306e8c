"""Reads state dicts as other programs save them, and loads them whole or not at all."""

import argparse
import copy
import re
from collections.abc import Collection, Mapping
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustkernels._utils.files import Location
from robustkernels.data.classes import listed

_USUAL_KEYS = (
    "state_dict",
    "model_state_dict",
    "model_state",
    "model",
    "net",
    "network",
    "weights",
)
_WRAPPERS = re.compile(r"(?:^|(?<=\.))(?:module|_orig_mod)\.")
# A model may have these buffers without the file: its input normalisation, and BatchNorm's counter.
_OPTIONAL = re.compile(r"(.*\.)?(mean|std|num_batches_tracked)")
# A file may have these without the model: what a training module holds beside its network.
_BESIDE = re.compile(r"(\w+_)?(criterion|loss|losses|metrics?|(class|pos)_weights?)(_\w+)?(\..+)?")


def read_torch_file(path: Location, key: str | None) -> dict[str, Any]:
    """The state dict of a file from ``torch.save``. No code in the file runs."""
    # Training scripts save their flags and best accuracy beside the weights.
    scalar = np.float64().__reduce__()[0]
    numbers = [type(np.dtype(code)) for code in ("f4", "f8", "i8")]
    plain: Any = [argparse.Namespace, np.dtype, *numbers, scalar]
    plain.append((scalar, "numpy.core.multiarray.scalar"))  # Its name before NumPy 2.
    new = [item for item in plain if item not in torch.serialization.get_safe_globals()]
    try:
        with torch.serialization.safe_globals(new), Path(path).expanduser().open("rb") as file:
            saved = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle fails in many ways.
        if refused := re.search(r"GLOBAL (\S+)", str(error)):
            raise ValueError(
                f"{path} holds a {refused[1]}, and reading that could run code. If you trust the "
                "file, load it yourself, and save only its state_dict()"
            ) from error
        raise ValueError(
            f"{path} is not a whole safetensors file, nor a state dict from torch.save"
        ) from error
    found = _state_dicts(saved)
    usual = [name for name in found if name.lower().split("/")[0] in _USUAL_KEYS]
    choices = [key] if key else usual or list(found)
    if len(choices) != 1 or choices[0] not in found:
        raise ValueError(
            f"{path} has state dicts under the keys {list(found)}: choose one with --weights-key "
            "(key=)"
            if found
            else f"{path} holds no state dict"
        )
    return dict(found[choices[0]])


def fill(model: nn.Module, weights: Mapping[str, Any], path: Location) -> None:
    """Loads ``weights`` under the model's own names. After a mismatch, the model is as it was."""
    before = copy.deepcopy(model.state_dict())
    if not any(_BESIDE.fullmatch(without_wrappers(name)) for name in before):
        weights = {k: v for k, v in weights.items() if not _BESIDE.fullmatch(without_wrappers(k))}
    names, buffers = _own_names(weights, before), dict(model.named_buffers(remove_duplicate=False))
    renamed = {names[name]: value for name, value in weights.items()}
    try:
        missing, unexpected = model.load_state_dict(renamed, strict=False)
        missing = [name for name in missing if not (name in buffers and _OPTIONAL.fullmatch(name))]
        problems = [
            f"{what} {listed(found, 2)}"
            for what, found in (("the file lacks", missing), ("the model lacks", unexpected))
            if found
        ]
    except RuntimeError as error:
        problems = [listed(_other_shapes(renamed, before), 2) or " ".join(str(error).split())[:200]]
    if problems:
        model.load_state_dict(before)
        raise ValueError(f"{path} does not fit the model: {'; '.join(problems)}")


def without_wrappers(name: str) -> str:
    return _WRAPPERS.sub("", name)


def _state_dicts(saved: Any, key: str = "") -> dict[str, Mapping[str, Any]]:
    """By their keys, which a slash joins where they are nested."""
    if not isinstance(saved, Mapping) or key.count("/") > 1:
        return {}
    found: dict[str, Mapping[str, Any]] = {}
    for name, value in saved.items():
        if isinstance(name, str) and not name.lower().startswith(("opt", "sched", "lr_sched")):
            found |= _state_dicts(value, f"{key}/{name}" if key else name)
    has_tensors = any(isinstance(value, Tensor) for value in saved.values())
    is_one = has_tensors and all(isinstance(name, str) for name in saved)
    return found or ({key: saved} if is_one else {})


def _own_names(saved: Collection[str], own: Collection[str]) -> dict[str, str]:
    """The model's name for each saved one, where the two differ by what was wrapped around them."""
    best = {name: name for name in saved}
    for plain in (lambda names: {without_wrappers(name): name for name in names}, _without_prefix):
        theirs, ours = plain(saved), plain(own)
        names = {name: ours.get(short, name) for short, name in theirs.items()}
        if len(names) == len(saved) and _count_in(names, own) > _count_in(best, own):
            best = names
    return best


def _without_prefix(names: Collection[str]) -> dict[str, str]:
    """Drops what all weights share, such as the ``1.`` of a network behind ``Normalize``."""
    plain = {without_wrappers(name): name for name in names}
    paths = [name.split(".")[:-1] for name in plain if not _OPTIONAL.fullmatch(name)]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    prefix = "".join(f"{parts[0]}." for parts in shared)
    return {short.removeprefix(prefix): name for short, name in plain.items()}


def _count_in(names: Mapping[str, str], own: Collection[str]) -> int:
    return sum(name in own for name in names.values())


def _other_shapes(weights: Mapping[str, Any], own: Mapping[str, Any]) -> list[str]:
    return [
        f"{name} is {list(value.shape)} in the file and {list(own[name].shape)} in the model"
        for name, value in weights.items()
        if type(value) is type(own.get(name)) is Tensor and value.shape != own[name].shape
    ]
