"""Describes our models as plain data, and builds them again from it."""

from typing import Any

import torch
from torch import fx, nn

from robustkernels._utils.modules import unwrap_model
from robustkernels.data.classes import preprocessing_of
from robustkernels.models.cifar_resnet import CifarResNet
from robustkernels.models.ensemble import Ensemble
from robustkernels.models.multi_exit import MultiExit
from robustkernels.models.normalize import Normalize
from robustkernels.models.resnet import ResNet18, WideResNet
from robustkernels.models.small_cnn import SmallCNN
from robustkernels.models.vgg import VGG16
from robustkernels.models.weights import without_wrappers

Architecture = dict[str, Any]

# Each keeps the arguments that made it in `arguments`. A description can name no other class.
_CLASSES = {
    cls.__name__: cls
    for cls in (CifarResNet, MultiExit, Normalize, ResNet18, SmallCNN, VGG16, WideResNet)
}


def describe(model: nn.Module) -> Architecture | None:
    """None unless ``model`` is one of ours with its layers unchanged, or a sequence of those."""
    try:
        architecture = _described(model)
    except LookupError:
        return None
    return architecture if _layers(build(architecture)) == _layers(model) else None


def build(architecture: Architecture) -> nn.Module:
    """The model, with fresh weights. Torch's random generator is left as it was."""
    with torch.random.fork_rng([]):
        return _built(architecture)


def image_shape_of(model: nn.Module) -> tuple[int, ...] | None:
    """The ``(C, H, W)`` that the model was trained or built for, if it is known."""
    if shape := (preprocessing_of(model) or {}).get("shape"):
        return tuple(shape)
    return next((vars(m)["image_shape"] for m in model.modules() if "image_shape" in vars(m)), None)


def plain_backbone(model: nn.Module) -> nn.Module | None:
    """``model`` without its exits, which has fresh weights, or with one member for an ensemble.

    None if the exits are on a backbone that cannot be built again.
    """
    if type(model) is nn.Sequential:
        layers = [plain for layer in model if (plain := plain_backbone(layer)) is not None]
        if layers == list(model):
            return model
        return nn.Sequential(*layers) if len(layers) == len(model) else None
    if isinstance(model, Ensemble):
        return plain_backbone(model.members[0])
    if isinstance(model, MultiExit):
        architecture = describe(model)
        return build(architecture["backbone"]) if architecture else None
    return model


def _layers(model: nn.Module) -> list[tuple[str, str, str]]:
    return [
        (without_wrappers(f"{name}."), type(layer).__name__, layer.extra_repr())
        for name, layer in model.named_modules()
        # A copy of a traced trunk has a class of another name.
        if not isinstance(layer, fx.GraphModule) and unwrap_model(layer) is layer
    ]


def _described(model: nn.Module) -> Architecture:
    model = unwrap_model(model)
    if type(model) is nn.Sequential:
        return {"class": "Sequential", "layers": [_described(layer) for layer in model]}
    if type(model) is Ensemble:
        return {"class": "Ensemble", "members": [_described(member) for member in model.members]}
    shape = {"built_for": list(vars(model)["image_shape"])} if "image_shape" in vars(model) else {}
    return _from_arguments(type(model), vars(model)["arguments"]) | shape


def _from_arguments(cls: type, arguments: dict[str, Any]) -> Architecture:
    if _CLASSES[cls.__name__] is not cls:
        raise LookupError(cls)
    if cls is MultiExit:
        arguments = arguments | {"backbone": _from_arguments(*arguments["backbone"])}
    return {"class": cls.__name__, **arguments}


def _built(architecture: Architecture) -> nn.Module:
    arguments = dict(architecture)
    name = arguments.pop("class")
    if name == "Sequential":
        return nn.Sequential(*map(_built, arguments["layers"]))
    if name == "Ensemble":
        return Ensemble(map(_built, arguments["members"]))
    if name not in _CLASSES:
        raise ValueError(f"this release has no model class {name!r}")
    if name == "MultiExit":
        arguments["backbone"] = _built(arguments["backbone"])
        arguments["example"] = torch.zeros(1, *arguments.pop("image_shape"))
    built_for = arguments.pop("built_for", None)
    model: nn.Module = _CLASSES[name](**arguments)
    if built_for:
        vars(model)["image_shape"] = tuple(built_for)
    return model
