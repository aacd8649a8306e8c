"""A convolution or its input gradient, and the steps that the kernel fuses after it."""

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]


def convolution(
    x: Tensor, weight: Tensor, stride: Pair, padding: Pair, input_size: Pair | None = None
) -> Tensor:
    """With `input_size`, `x` is an output's gradient, and the result that of such an input."""
    x, weight = x.double(), weight.double()
    if input_size is None:
        return functional.conv2d(x, weight, None, stride, padding)
    image = x.new_zeros(len(x), weight.shape[1], *input_size, requires_grad=True)
    with torch.enable_grad():
        output = functional.conv2d(image, weight, None, stride, padding)
    return torch.autograd.grad(output, image, x)[0]


def epilogue(
    x: Tensor,
    *,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    scale: Tensor | None = None,
    shift: Tensor | None = None,
    relu: bool = False,
    mask: Tensor | None = None,
    late_residual: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the sum before `scale`, and where a ReLU passes a gradient. Masks are boolean."""

    def per_channel(values: Tensor | None, default: float) -> Tensor | float:
        return default if values is None else values.view(-1, *[1] * (x.dim() - 2))

    total = x.double() + per_channel(bias, 0) + (0 if residual is None else residual)
    output = total * per_channel(scale, 1) + per_channel(shift, 0)
    signs = ~(output <= 0)
    if relu:
        output = output.relu()
    if mask is not None:
        output = torch.where(mask, output, 0)
    return output + (0 if late_residual is None else late_residual), total, signs
