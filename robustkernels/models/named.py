"""The models that have a name."""

import re
from collections.abc import Sequence

import torch
from torch import nn

from robustkernels.data.npz import layout_hint
from robustkernels.models.cifar_resnet import CifarResNet
from robustkernels.models.ensemble import Ensemble
from robustkernels.models.layers import check_size
from robustkernels.models.multi_exit import MultiExit
from robustkernels.models.resnet import ResNet18, WideResNet
from robustkernels.models.small_cnn import SmallCNN
from robustkernels.models.vgg import VGG16

# "resnet32" and "wrn-28-10" stand for their families.
NAMES = ("small-cnn", "resnet32", "resnet18", "preact-resnet18", "wrn-28-10", "vgg16")
# F and F+D are one network: they differ in the loss that trains it.
_FUSION = {"F": True, "D": False, "F+D": True}
VARIANTS = ("B", *_FUSION)
_EXITS = 3
# These are 6n + 2 as well, but the names belong to bottleneck networks.
_IMAGENET_RESNETS = ("resnet50", "resnet152", "resnet200")


def build_named(
    name: str,
    image_shape: Sequence[int],
    num_classes: int,
    *,
    variant: str = "B",
    members: int = 1,
) -> nn.Module:
    """A model with fresh weights, for images of shape ``(C, H, W)``.

    Args:
        name: one of ``NAMES``, or another depth or width, such as ``resnet20`` or ``wrn-16-4``.
        image_shape: ``(C, H, W)``.
        num_classes: the number of logits.
        variant: ``B`` is the backbone alone. ``D`` gives it exits, ``F`` and ``F+D`` fused ones.
        members: more than one makes an ``Ensemble`` of that many backbones.
    """
    if variant not in VARIANTS:
        raise ValueError(f"no variant is named {variant!r}; choose from {', '.join(VARIANTS)}")
    if len(image_shape) != 3 or min(image_shape) < 1:
        raise ValueError(
            f"image_shape must be (C, H, W), got {tuple(image_shape)}{layout_hint(image_shape)}"
        )
    if num_classes < 2:
        raise ValueError(f"num_classes must be at least 2, got {num_classes}")
    if members < 1:
        raise ValueError(f"members must be at least 1, got {members}")
    if members > 1:
        if variant != "B":
            raise ValueError(f"an ensemble is made of plain backbones (variant B), not {variant}")
        first = build_named(name, image_shape, num_classes)
        weights = members * sum(weight.numel() for weight in first.parameters())
        check_size("Ensemble", weights=weights, num_classes=num_classes, layers=members)
        others = [build_named(name, image_shape, num_classes) for _ in range(members - 1)]
        return Ensemble([first, *others])
    backbone = _backbone(name, image_shape, num_classes)
    if variant == "B":
        vars(backbone)["image_shape"] = tuple(image_shape)  # Checkpoints keep it, for export.
        return backbone
    example = torch.zeros(1, *image_shape)
    stages = [child for child, _ in backbone.named_children() if child.startswith("layer")]
    return MultiExit(backbone, stages[-_EXITS:], num_classes, example, fusion=_FUSION[variant])


def _backbone(name: str, image_shape: Sequence[int], num_classes: int) -> nn.Module:
    channels = image_shape[0]
    if name == "small-cnn":
        return SmallCNN(image_shape, num_classes)
    if name in ("resnet18", "preact-resnet18"):
        return ResNet18(num_classes, in_channels=channels, preactivation=name != "resnet18")
    if name == "vgg16":
        return VGG16(num_classes, in_channels=channels)
    if (sizes := re.fullmatch(r"resnet(\d+)", name)) and name not in _IMAGENET_RESNETS:
        return CifarResNet(int(sizes[1]), num_classes, in_channels=channels)
    if sizes := re.fullmatch(r"wrn-(\d+)-(\d+)", name):
        return WideResNet(int(sizes[1]), int(sizes[2]), num_classes, in_channels=channels)
    raise ValueError(
        f"no model is named {name!r}; choose from {', '.join(NAMES)}, "
        "or another size such as resnet20 or wrn-16-4"
    )
