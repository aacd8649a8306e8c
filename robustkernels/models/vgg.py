"""VGG-16 in its usual form for small images."""

from torch import Tensor, nn

from robustkernels.models.layers import check_size, conv_norm, pooled_linear, stage


class VGG16(nn.Module):
    """Simonyan and Zisserman's 13 convolutions, with BatchNorm, and then one linear layer.

    ``layer1`` to ``layer5`` are each followed by max pooling. Images may have any size.

    Args:
        num_classes: the number of logits.
        in_channels: of the images.
        width: the five stages have 1, 2, 4, 8 and 8 times this many channels.
    """

    def __init__(self, num_classes: int = 10, *, in_channels: int = 3, width: int = 64) -> None:
        super().__init__()
        weights = 3591 * width**2 + (9 * in_channels + 8 * num_classes) * width
        check_size("VGG16", weights=weights, num_classes=num_classes)
        self.arguments = dict(num_classes=num_classes, in_channels=in_channels, width=width)
        self.layer1 = stage(_convolution, in_channels, width, 2, stride=1)
        self.layer2 = stage(_convolution, width, 2 * width, 2, stride=1)
        self.layer3 = stage(_convolution, 2 * width, 4 * width, 3, stride=1)
        self.layer4 = stage(_convolution, 4 * width, 8 * width, 3, stride=1)
        self.layer5 = stage(_convolution, 8 * width, 8 * width, 3, stride=1)
        # Rounding up lets images below 32x32 through all five halvings.
        self.pool = nn.MaxPool2d(2, ceil_mode=True)
        self.classifier = nn.Sequential(*pooled_linear(8 * width, num_classes))
        for module in self.modules():
            if isinstance(module, nn.Conv2d):
                nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")

    def forward(self, x: Tensor) -> Tensor:
        for layer in (self.layer1, self.layer2, self.layer3, self.layer4, self.layer5):
            x = self.pool(layer(x))
        logits: Tensor = self.classifier(x)
        return logits


def _convolution(in_channels: int, out_channels: int, stride: int) -> nn.Sequential:
    return nn.Sequential(*conv_norm(in_channels, out_channels, stride), nn.ReLU())
