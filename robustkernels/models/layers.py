"""Building blocks that the networks share."""

from collections.abc import Callable

from torch import nn

from robustkernels.data.limits import MOST_CLASSES

_MOST_WEIGHTS, _MOST_LAYERS = 10**9, 2000


def check_size(owner: str, *, weights: int, num_classes: int, layers: int = 0) -> None:
    """Refuses an absurd network before it is allocated. ``weights`` may be an estimate."""
    for what, count, most in (
        ("classes", num_classes, MOST_CLASSES),
        ("layers", layers, _MOST_LAYERS),
        ("weights", weights, _MOST_WEIGHTS),
    ):
        if count > most:
            hint = ". Labels must be class indices from 0" if what == "classes" else ""
            raise ValueError(f"{owner}: {count:,} {what} are over the limit of {most:,}{hint}")


def conv_norm(in_channels: int, out_channels: int, stride: int = 1) -> list[nn.Module]:
    """A 3x3 convolution and its BatchNorm."""
    conv = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return [conv, nn.BatchNorm2d(out_channels)]


def pooled_linear(channels: int, num_classes: int) -> list[nn.Module]:
    """Logits from the mean of each channel."""
    return [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, num_classes)]


def stage(
    block: Callable[[int, int, int], nn.Module],
    in_channels: int,
    out_channels: int,
    blocks: int,
    stride: int,
) -> nn.Sequential:
    """Blocks in a row, of which only the first changes the shape."""
    first = block(in_channels, out_channels, stride)
    return nn.Sequential(first, *(block(out_channels, out_channels, 1) for _ in range(blocks - 1)))
