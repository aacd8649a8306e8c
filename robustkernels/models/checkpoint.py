"""Checkpoints: one safetensors file with a model's weights and what it takes to rebuild it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from robustkernels._utils.files import Location
from robustkernels.data.tensor_file import TensorFormat, read_tensors
from robustkernels.models.architecture import build, describe

_FORMAT = TensorFormat("robustkernels checkpoint", 1)
# The weights keep their own names, so that other programs can read them.
_EXTRA = "extra/"


class Checkpoint(NamedTuple):
    model: nn.Module
    metadata: dict[str, Any]
    extra: dict[str, Tensor]


def save_checkpoint(
    model: nn.Module,
    path: Location,
    *,
    metadata: Mapping[str, Any] | None = None,
    extra: Mapping[str, Tensor] | None = None,
) -> None:
    """Writes ``model`` atomically, with any JSON ``metadata`` and ``extra`` tensors."""
    tensors = model.state_dict() | {_EXTRA + name: value for name, value in (extra or {}).items()}
    _FORMAT.write(
        path, tensors, {"architecture": describe(model), "metadata": dict(metadata or {})}
    )


def load_checkpoint(path: Location, model: nn.Module | None = None) -> Checkpoint:
    """Rebuilds the model, on the CPU and in eval mode, or else loads the weights into ``model``."""
    tensors, record = _FORMAT.read(path)
    if model is not None:
        _fill(model, tensors, path)
    elif record["architecture"] is None:
        raise ValueError(
            f"{path} holds a model that is not one of rk.models, so it cannot be rebuilt: "
            "supply the model, and load these weights into it (module:function --weights FILE)"
        )
    else:
        model = _fill(build(record["architecture"]), tensors, path, keep_dtypes=True).eval()
    extra = {k.removeprefix(_EXTRA): v for k, v in tensors.items() if k.startswith(_EXTRA)}
    return Checkpoint(model, record["metadata"], extra)


def load_weights(model: nn.Module, path: Location) -> nn.Module:
    """Loads a checkpoint's weights, or any safetensors state dict, into ``model``."""
    return _fill(model, read_tensors(path)[0], path)


def _fill(
    model: nn.Module, tensors: dict[str, Tensor], path: Location, keep_dtypes: bool = False
) -> nn.Module:
    weights = {name: value for name, value in tensors.items() if not name.startswith(_EXTRA)}
    try:
        model.load_state_dict(weights, assign=keep_dtypes)
    except RuntimeError as error:
        raise ValueError(
            f"{path} does not fit the model: {' '.join(str(error).split())}"
        ) from error
    return model
