"""The small network of two convolutions and two linear layers."""

import math
from collections.abc import Sequence

from torch import Tensor, nn

from robustkernels.models.layers import check_size


class SmallCNN(nn.Module):
    """Two 5x5 convolutions (``layer1``, ``layer2``), then ``hidden`` features and the logits.

    The convolutions halve the image by their stride, at a quarter of the work of pooling.

    Args:
        image_shape: ``(C, H, W)``.
        num_classes: the number of logits.
        widths: the channels of the two convolutions.
        hidden: the features of the first linear layer.
    """

    def __init__(
        self,
        image_shape: Sequence[int] = (1, 28, 28),
        num_classes: int = 10,
        *,
        widths: tuple[int, int] = (16, 32),
        hidden: int = 128,
    ) -> None:
        super().__init__()
        if len(image_shape) != 3:
            raise ValueError(f"SmallCNN: image_shape must be (C, H, W), got {tuple(image_shape)}")
        self.arguments = dict(
            image_shape=list(image_shape), num_classes=num_classes, widths=widths, hidden=hidden
        )
        self.image_shape = channels, height, width = tuple(image_shape)
        flat = widths[1] * math.ceil(height / 4) * math.ceil(width / 4)
        weights = 25 * widths[0] * (channels + widths[1]) + (flat + num_classes) * hidden
        check_size("SmallCNN", weights=weights, num_classes=num_classes)
        self.layer1 = _halving_conv(channels, widths[0])
        self.layer2 = _halving_conv(widths[0], widths[1])
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(flat, hidden), nn.ReLU())
        self.classifier = nn.Linear(hidden, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.hidden(self.layer2(self.layer1(x))))
        return logits


def _halving_conv(in_channels: int, out_channels: int) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(in_channels, out_channels, 5, stride=2, padding=2), nn.ReLU())
