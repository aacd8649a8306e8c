"""The residual networks that He et al. (2016) define for CIFAR-10."""

import torch.nn.functional as F
from torch import Tensor, nn

from robustkernels.models.layers import check_size, conv_norm, pooled_linear, stage


class CifarResNet(nn.Module):
    """ResNet of ``depth`` 6n + 2: ``layer1`` to ``layer3`` have n blocks each.

    Images may have any size.

    Args:
        depth: 8, 14, 20, ...
        num_classes: the number of logits.
        in_channels: of the images.
        width: the three stages have 1, 2 and 4 times this many channels.
    """

    def __init__(
        self, depth: int = 32, num_classes: int = 10, *, in_channels: int = 3, width: int = 16
    ) -> None:
        super().__init__()
        blocks, remainder = divmod(depth - 2, 6)
        if remainder or blocks < 1:
            raise ValueError(f"CifarResNet: depth must be 6n + 2 (8, 14, 20, ...), got {depth}")
        weights = 378 * blocks * width**2 + (9 * in_channels + 4 * num_classes) * width
        check_size("CifarResNet", weights=weights, num_classes=num_classes, layers=depth)
        self.arguments = dict(
            depth=depth, num_classes=num_classes, in_channels=in_channels, width=width
        )
        self.stem = nn.Sequential(*conv_norm(in_channels, width), nn.ReLU())
        self.layer1 = stage(_Block, width, width, blocks, stride=1)
        self.layer2 = stage(_Block, width, 2 * width, blocks, stride=2)
        self.layer3 = stage(_Block, 2 * width, 4 * width, blocks, stride=2)
        self.classifier = nn.Sequential(*pooled_linear(4 * width, num_classes))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.layer3(self.layer2(self.layer1(self.stem(x)))))
        return logits


class _Block(nn.Module):
    """Two convolutions beside a shortcut without weights: subsample, then add zero channels."""

    def __init__(self, in_channels: int, out_channels: int, stride: int) -> None:
        super().__init__()
        self.residual = nn.Sequential(
            *conv_norm(in_channels, out_channels, stride),
            nn.ReLU(),
            *conv_norm(out_channels, out_channels),
        )
        self.stride = stride
        self.new_channels = out_channels - in_channels

    def forward(self, x: Tensor) -> Tensor:
        shortcut = x
        if self.stride > 1:
            subsampled = x[:, :, :: self.stride, :: self.stride]
            shortcut = F.pad(subsampled, (0, 0, 0, 0, 0, self.new_channels))
        return F.relu(self.residual(x) + shortcut)
