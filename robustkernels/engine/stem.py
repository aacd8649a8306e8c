"""A faster input gradient for a convolution that reads an image's few channels.

CPU kernels put channels in the SIMD lanes, so a gradient with one or three channels leaves most of
them idle. Here each tile of pixels is the channels of one output of an ordinary convolution.
"""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

_LANES = 16


def is_thin(layer: nn.Module) -> bool:
    return (
        type(layer) is nn.Conv2d
        and layer.in_channels <= 3
        and (layer.groups, layer.dilation, layer.padding_mode) == (1, (1, 1), "zeros")
        and not isinstance(layer.padding, str)
        and layer.weight.is_cpu
        and layer.weight.dtype == torch.float32
    )


class _Axis:
    """Pixel `tile * q + a` takes its gradient from the outputs `hop * q + d`, for d in `reach`."""

    def __init__(self, size: int, stride: int, padding: int, channels: int) -> None:
        self.hop = max(math.isqrt(_LANES // channels) // stride, 1)
        self.tile = stride * self.hop
        self.reach = range(
            -((size - 1 - padding) // stride), (self.tile - 1 + padding) // stride + 1
        )
        taps = torch.arange(self.tile)[:, None] + padding - stride * torch.tensor(self.reach)
        self.taps = torch.where((taps >= 0) & (taps < size), taps, size)  # `size` holds a zero.

    def window(self, pixels: int, outputs: int) -> tuple[int, slice]:
        """The padding around the outputs, and which results of the convolution are tiles."""
        tiles = -(-pixels // self.tile)
        padding = max(-self.reach.start, (tiles - 1) * self.hop + self.reach.stop - outputs, 0)
        first = -(-(padding + self.reach.start) // self.hop)
        return first * self.hop - self.reach.start, slice(first, first + tiles)


class Stem:
    """Stands in for the `forward` of a layer that `is_thin`, whose weights must not change."""

    def __init__(self, layer: Any) -> None:
        self.arguments = layer.weight, layer.bias, layer.stride, layer.padding
        self.rows, self.columns = (
            _Axis(*axis, layer.in_channels)
            for axis in zip(layer.kernel_size, layer.stride, layer.padding, strict=True)
        )
        taps = functional.pad(layer.weight, (0, 1, 0, 1))[:, :, self.rows.taps][
            ..., self.columns.taps
        ]
        kernel = taps.permute(1, 2, 4, 0, 3, 5).flatten(0, 2)
        self.kernel = torch.empty_like(kernel, memory_format=torch.channels_last).copy_(kernel)

    def __call__(self, x: Tensor) -> Tensor:
        if x.requires_grad and x.dim() == 4 and not torch.is_autocast_enabled("cpu"):
            return _Convolution.apply(x, self)
        return functional.conv2d(x, *self.arguments)

    def input_gradient(self, upstream: Tensor, shape: torch.Size) -> Tensor:
        rows, columns = self.rows, self.columns
        top, kept_rows = rows.window(shape[2], upstream.shape[2])
        left, kept_columns = columns.window(shape[3], upstream.shape[3])
        tiles = functional.conv2d(upstream, self.kernel, None, (rows.hop, columns.hop), (top, left))
        tiles = tiles[:, :, kept_rows, kept_columns].unflatten(1, (-1, rows.tile, columns.tile))
        image = tiles.permute(0, 1, 4, 2, 5, 3).contiguous().flatten(4).flatten(2, 3)
        return image[:, :, : shape[2], : shape[3]]


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, stem: Stem) -> Tensor:
        ctx.stem, ctx.shape = stem, x.shape
        return functional.conv2d(x, *stem.arguments)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return ctx.stem.input_gradient(upstream, ctx.shape), None
