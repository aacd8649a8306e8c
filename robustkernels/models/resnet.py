"""ResNet-18 for small images, its pre-activation form, and WideResNet."""

import torch.nn.functional as F
from torch import Tensor, nn

from robustkernels.models.layers import check_size, conv_norm, pooled_linear, stage


class ResNet18(nn.Module):
    """He et al.'s ResNet-18 with the usual stem for small images: one 3x3 convolution, no pooling.

    Images may have any size.

    Args:
        num_classes: the number of logits.
        in_channels: of the images.
        width: ``layer1`` to ``layer4`` have 1, 2, 4 and 8 times this many channels.
        preactivation: put each BatchNorm and ReLU before its convolution.
    """

    def __init__(
        self,
        num_classes: int = 10,
        *,
        in_channels: int = 3,
        width: int = 64,
        preactivation: bool = False,
    ) -> None:
        super().__init__()
        weights = 2724 * width**2 + (9 * in_channels + 8 * num_classes) * width
        check_size("ResNet18", weights=weights, num_classes=num_classes)
        self.arguments = dict(
            num_classes=num_classes,
            in_channels=in_channels,
            width=width,
            preactivation=preactivation,
        )
        block = _PreActivationBlock if preactivation else _Block
        conv, norm = conv_norm(in_channels, width)
        self.stem = conv if preactivation else nn.Sequential(conv, norm, nn.ReLU())
        self.layer1 = stage(block, width, width, 2, stride=1)
        self.layer2 = stage(block, width, 2 * width, 2, stride=2)
        self.layer3 = stage(block, 2 * width, 4 * width, 2, stride=2)
        self.layer4 = stage(block, 4 * width, 8 * width, 2, stride=2)
        if preactivation:
            self.layer4.extend(_activation(8 * width))
        self.classifier = nn.Sequential(*pooled_linear(8 * width, num_classes))

    def forward(self, x: Tensor) -> Tensor:
        x = self.layer2(self.layer1(self.stem(x)))
        logits: Tensor = self.classifier(self.layer4(self.layer3(x)))
        return logits


class WideResNet(nn.Module):
    """Zagoruyko and Komodakis' WRN of ``depth`` 6n + 4, without dropout.

    ``layer1`` to ``layer3`` have n pre-activation blocks each. Images may have any size.

    Args:
        depth: 10, 16, 22, ...
        widen: the three stages have 16, 32 and 64 times this many channels.
        num_classes: the number of logits.
        in_channels: of the images.
    """

    def __init__(
        self, depth: int = 28, widen: int = 10, num_classes: int = 10, *, in_channels: int = 3
    ) -> None:
        super().__init__()
        blocks, remainder = divmod(depth - 4, 6)
        if remainder or blocks < 1:
            raise ValueError(f"WideResNet: depth must be 6n + 4 (10, 16, 22, ...), got {depth}")
        if widen < 1:
            raise ValueError(f"WideResNet: widen must be at least 1, got {widen}")
        self.arguments = dict(
            depth=depth, widen=widen, num_classes=num_classes, in_channels=in_channels
        )
        width = 16 * widen
        weights = (378 * blocks - 90) * width**2 + 4 * num_classes * width
        check_size("WideResNet", weights=weights, num_classes=num_classes, layers=depth)
        self.stem = nn.Conv2d(in_channels, 16, 3, padding=1, bias=False)
        self.layer1 = stage(_PreActivationBlock, 16, width, blocks, stride=1)
        self.layer2 = stage(_PreActivationBlock, width, 2 * width, blocks, stride=2)
        self.layer3 = stage(_PreActivationBlock, 2 * width, 4 * width, blocks, stride=2)
        self.layer3.extend(_activation(4 * width))
        self.classifier = nn.Sequential(*pooled_linear(4 * width, num_classes))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.layer3(self.layer2(self.layer1(self.stem(x)))))
        return logits


class _Block(nn.Module):
    """Two convolutions beside a shortcut, which is a 1x1 convolution where the shape changes."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *conv_norm(in_channels, out_channels, stride),
            nn.ReLU(),
            *conv_norm(out_channels, out_channels),
        )
        self.shortcut: nn.Module = nn.Identity()
        if projection := _projection(in_channels, out_channels, stride):
            self.shortcut = nn.Sequential(projection, nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(self.residual(x) + self.shortcut(x))


class _PreActivationBlock(nn.Module):
    """Only a projecting shortcut reads the activated input: the others stay the identity."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.activation = _activation(in_channels)
        self.residual = nn.Sequential(
            *conv_norm(in_channels, out_channels, stride),
            nn.ReLU(),
            nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False),
        )
        self.projection = _projection(in_channels, out_channels, stride)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(x)
        shortcut = x if self.projection is None else self.projection(activated)
        output: Tensor = self.residual(activated) + shortcut
        return output


def _activation(channels: int) -> nn.Sequential:
    return nn.Sequential(nn.BatchNorm2d(channels), nn.ReLU())


def _projection(in_channels: int, out_channels: int, stride: int) -> nn.Conv2d | None:
    if stride == 1 and in_channels == out_channels:
        return None
    return nn.Conv2d(in_channels, out_channels, 1, stride, bias=False)
