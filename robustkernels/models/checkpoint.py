"""Checkpoints: one safetensors file with a model's weights and what it takes to rebuild it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from robustkernels._utils.files import Location
from robustkernels._utils.modules import unwrap_model
from robustkernels.data.classes import class_names_of, preprocessing_of
from robustkernels.data.tensor_file import TensorFormat, is_safetensors, read_tensors
from robustkernels.models.architecture import build, describe
from robustkernels.models.weights import fill, read_torch_file, without_wrappers

_FORMAT = TensorFormat("robustkernels checkpoint", 1)
# The weights keep their own names, so that other programs can read them.
_EXTRA = "extra/"
_ABOUT_DATA = ("class_names", "preprocessing")  # A record may lack them.
_SUPPLY_THE_MODEL = (
    "supply the model, and load these weights into it (module:function --weights FILE)"
)


class Checkpoint(NamedTuple):
    """A model, with the ``metadata`` and the ``extra`` tensors that were saved beside it."""

    model: nn.Module
    metadata: dict[str, Any]
    extra: dict[str, Tensor]


def save_checkpoint(
    model: nn.Module,
    path: Location,
    *,
    metadata: Mapping[str, Any] | None = None,
    extra: Mapping[str, Tensor] | None = None,
    class_names: Sequence[str] | None = None,
    preprocessing: Mapping[str, Any] | None = None,
) -> None:
    """Writes a model atomically. A file that is not a checkpoint is never replaced.

    Args:
        model: any module. DataParallel, DDP and ``torch.compile`` wrappers are left out.
        path: the file.
        metadata: any JSON.
        extra: further tensors, by name.
        class_names: the name of each output; by default, ``model.class_names``.
        preprocessing: an ``ImageFolder``'s ``preprocessing``; by default, ``model.preprocessing``.
    """
    if isinstance(class_names, str) or not all(isinstance(n, str) for n in class_names or ()):
        raise TypeError(f"save_checkpoint: class_names must be strings, not {class_names!r:.60}")
    about_data = {
        "class_names": list(class_names) if class_names else class_names_of(model),
        "preprocessing": dict(preprocessing) if preprocessing else preprocessing_of(model),
    }
    model = unwrap_model(model)
    tensors = model.state_dict() | {_EXTRA + name: value for name, value in (extra or {}).items()}
    record = {"architecture": describe(model), "metadata": dict(metadata or {})}
    _FORMAT.write(path, tensors, record | about_data)


def load_checkpoint(path: Location, model: nn.Module | None = None) -> Checkpoint:
    """Reads a checkpoint. The model gets the ``class_names`` and ``preprocessing`` that it holds.

    Args:
        path: the file.
        model: the module to load the weights into. Without one, the model is rebuilt, on the CPU
            and in eval mode.
    """
    if not is_safetensors(path):
        raise ValueError(f"{path} is not a {_FORMAT.name}. If it has weights, {_SUPPLY_THE_MODEL}")
    tensors, record = _FORMAT.read(path)
    extra = {k.removeprefix(_EXTRA): tensors.pop(k) for k in list(tensors) if k.startswith(_EXTRA)}
    if model is None:
        model = _rebuilt(record.get("architecture"), tensors, path)
        vars(model).update({name: record.get(name) for name in _ABOUT_DATA})
    else:
        _filled(model, tensors, record, path)
    return Checkpoint(model, record.get("metadata", {}), extra)


def load_weights(model: nn.Module, path: Location, *, key: str | None = None) -> nn.Module:
    """Loads weights into a model, and returns it. After a mismatch, the model is as it was.

    Args:
        model: the network, which may be wrapped, or behind a ``Normalize``.
        path: a checkpoint, a safetensors state dict, or a file from ``torch.save``.
        key: which of the state dicts in a torch file; by default, the one under a usual key.
    """
    if not is_safetensors(path):
        fill(model, read_torch_file(path, key), path)
        return model
    if key is not None:
        raise ValueError(f"{path} is a safetensors file, which has one state dict and needs no key")
    tensors, header = read_tensors(path)
    is_ours = header.get("format") == _FORMAT.name
    return _filled(model, tensors, _FORMAT.record(header, path) if is_ours else {}, path)


def _filled(
    model: nn.Module, tensors: Mapping[str, Tensor], record: Mapping[str, Any], path: Location
) -> nn.Module:
    fill(model, {k: v for k, v in tensors.items() if not k.startswith(_EXTRA)}, path)
    known = {name: record[name] for name in _ABOUT_DATA if record.get(name) is not None}
    vars(unwrap_model(model)).update(known)
    return model


def _rebuilt(architecture: Any, weights: Mapping[str, Tensor], path: Location) -> nn.Module:
    if architecture is None:
        raise ValueError(
            f"{path} holds a model that is not one of rk.models, so it cannot be rebuilt: "
            + _SUPPLY_THE_MODEL
        )
    try:
        model = build(architecture)
        model.load_state_dict({without_wrappers(k): v for k, v in weights.items()}, assign=True)
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise ValueError(f"cannot rebuild {path}: {' '.join(str(error).split()):.200}") from error
    return model.eval()
