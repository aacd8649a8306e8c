"""The engine's float32 convolution for CPUs. Its weights are frozen, and it has no autograd."""

from typing import NamedTuple

import torch
from torch import Tensor

from robustkernels import native
from robustkernels.ops import dispatch
from robustkernels.reference.convolution import Pair

_kernel = dispatch.kernels.convolution_.default
# How many columns of the filters a product takes at a time, widest first.
_PANEL_WIDTHS = {"avx512": (64, 32, 16), "avx2": (16, 8), "portable": (8,)}


class Filters(NamedTuple):
    """Weights in the kernel's layout, for inputs of one size."""

    panels: Tensor
    route: str
    windows: list[int]  # Size, stride and padding: down, then across.
    output_shape: tuple[int, ...]  # Of one sample.


class Outputs(NamedTuple):
    output: Tensor
    sum: Tensor | None
    signs: Tensor | None


def choose_route(
    shape: tuple[int, ...], stride: Pair, padding: Pair, input_size: Pair, gradient: bool
) -> str:
    """The route for weights of this `shape`. Neither the batch nor a timing has a say."""
    size = shape[2:]
    overhangs = any(pad >= side for pad, side in zip(padding, size, strict=True))
    if gradient and (stride != (1, 1) or overhangs):
        return "scatter"
    if size == (3, 3) and stride == (1, 1):
        height, width = input_size if gradient else _output_size(size, stride, padding, input_size)
        tiles = -(-height // 4) * -(-width // 4)
        if 36 * tiles < 9 * height * width:
            return "winograd"
    # A few output channels would leave most lanes of a register idle.
    return "scatter" if gradient and shape[1] < 8 and size != (1, 1) else "gather"


def _output_size(size: tuple[int, ...], stride: Pair, padding: Pair, input_size: Pair) -> Pair:
    height, width = ((input_size[d] + 2 * padding[d] - size[d]) // stride[d] + 1 for d in (0, 1))
    return height, width


def pack_filters(
    weight: Tensor,
    stride: Pair = (1, 1),
    padding: Pair = (0, 0),
    input_size: Pair = (1, 1),
    *,
    gradient: bool = False,
    route: str | None = None,
) -> Filters:
    """Prepares `conv2d` on inputs of `input_size`, or `linear` if `weight` is a matrix.

    Args:
        weight: [outputs, inputs, height, width] or [outputs, inputs], in float32.
        stride: as for `conv2d`.
        padding: as for `conv2d`.
        input_size: the height and width of the convolution's input.
        gradient: prepare the way back, from the output's gradient to the input's.
        route: replaces that of `choose_route`.
    """
    rank = weight.dim()
    weight = weight.detach()[:, :, None, None] if rank == 2 else weight.detach()
    outputs, inputs, height, width = weight.shape
    route = route or choose_route(tuple(weight.shape), stride, padding, input_size, gradient)
    if not gradient:
        shape = outputs, *_output_size((height, width), stride, padding, input_size)
        panels = _panels(weight.permute(2, 3, 1, 0))
    elif route == "scatter":
        shape = inputs, *input_size
        panels = _panels(weight.permute(0, 2, 3, 1).flatten(1))
    else:  # With stride 1, the gradient is a convolution with the filters turned round.
        shape, padding = (inputs, *input_size), (height - 1 - padding[0], width - 1 - padding[1])
        panels = _panels(weight.permute(2, 3, 0, 1))
        if height * width > 1:
            panels = panels.unflatten(1, (-1, outputs)).flip(1).flatten(1, 2)
    windows = [height, stride[0], padding[0], width, stride[1], padding[1]]
    return Filters(panels, route, windows, shape[: rank - 1])


def _panels(matrix: Tensor) -> Tensor:
    """[..., columns] to [panels, rows, width], with the widest panel that wastes few columns."""
    columns, widths = matrix.shape[-1], _PANEL_WIDTHS[native.instruction_set()]
    least = columns + -columns % widths[-1]
    width = next(width for width in widths if columns + -columns % width <= 1.1 * least)
    if columns % width:
        matrix = torch.constant_pad_nd(matrix, (0, -columns % width))
    panels = matrix.unflatten(-1, (-1, width)).movedim(-2, 0)
    return panels.contiguous().flatten(1, -2)


def convolution(
    x: Tensor,
    filters: Filters | None,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    relu: bool = False,
    mask: Tensor | None = None,
    late_residual: Tensor | None = None,
    keep_sum: bool = False,
    keep_signs: bool = False,
) -> Outputs:
    """Applies the filters, and then each of the other arguments in their order.

    Args:
        x: [B, C, H, W], or [B, C] for a linear layer. Channels-last images are not copied.
        filters: from `pack_filters`. None applies only the rest.
        bias: added to each channel.
        residual: added to each output.
        scale: multiplies each channel.
        shift: added to each channel, with `scale`.
        relu: sets negative outputs to zero.
        mask: the `signs` of an earlier call. It sets outputs to zero where their bit is.
        late_residual: added to each output.
        keep_sum: also return the value before `scale`.
        keep_signs: also return where a ReLU passes a gradient: channel c of a pixel is bit c % 8
            of its byte c // 8.
    """
    shape = x.shape if filters is None else (x.shape[0], *filters.output_shape)
    layout = torch.channels_last if len(shape) == 4 else torch.contiguous_format
    output = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=layout)
    total = torch.empty_like(output) if keep_sum else None
    signs = None
    if keep_signs:
        packed = shape[0], -(-shape[1] // 8), *shape[2:]
        signs = torch.empty(packed, dtype=torch.uint8, device=x.device, memory_format=layout)
    _kernel(
        output,
        total,
        signs,
        x.contiguous(memory_format=layout),
        *((None, "none", []) if filters is None else filters[:3]),
        bias,
        None if residual is None else residual.contiguous(memory_format=layout),
        scale,
        shift,
        relu,
        mask,
        None if late_residual is None else late_residual.contiguous(memory_format=layout),
    )
    return Outputs(output, total, signs)
