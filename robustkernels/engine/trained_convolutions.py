"""Winograd's convolution in a pass whose weights are being trained."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from robustkernels._utils.torch_private import compiled_original, transforms_active
from robustkernels.ops.convolution import choose_route, convolution, pack_filters
from robustkernels.reference.convolution import Pair

# The filters are packed anew for each pass, which these many pixels and products repay.
_FEWEST_PIXELS, _FEWEST_PRODUCTS = 1024, 1 << 25


def winograd_convolutions(model: nn.Module, x: Tensor) -> AbstractContextManager[Any]:
    """Inside, a CPU's larger channels-last 3x3 convolutions run on the kernel.

    Args:
        model: is left to the compiler if any of it is compiled.
        x: its batch.
    """
    if not x.is_cpu or torch.compiler.is_compiling():
        return nullcontext()
    modules = list(model.modules())
    may_gain = any(isinstance(m, nn.Conv2d) and m.kernel_size == (3, 3) for m in modules)
    return _Routing() if may_gain and not any(map(compiled_original, modules)) else nullcontext()


class _Routing(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is torch.conv2d and len(args) == 7 and not types and _pays(*args):
            x, weight, bias, _, padding, _, _ = args
            return _Convolution.apply(x, weight, bias, padding)
        return func(*args, **(kwargs or {}))


def _pays(
    x: Tensor, weight: Tensor, _: object, stride: Any, padding: Any, dilation: Any, groups: int
) -> bool:
    if torch.compiler.is_compiling() or transforms_active() or torch.is_autocast_enabled("cpu"):
        return False
    is_plain = (stride, dilation, groups) == ((1, 1), (1, 1), 1) and padding in ((0, 0), (1, 1))
    if not (is_plain and x.dim() == 4 and x.is_cpu and x.dtype == weight.dtype == torch.float32):
        return False
    pixels, size = x.numel() // x.shape[1], (x.shape[2], x.shape[3])
    return (
        # Only then would PyTorch's own result have its channels last too.
        weight.stride(1) == 1 < weight.shape[1] == x.shape[1]
        and pixels >= max(_FEWEST_PIXELS, _FEWEST_PRODUCTS // weight.numel())
        and choose_route(tuple(weight.shape), stride, padding, size, False) == "winograd"
    )


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, padding: Pair) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.padding = padding
        filters = pack_filters(weight, (1, 1), padding, (x.shape[2], x.shape[3]))
        return convolution(x, filters, bias=None if bias is None else bias.contiguous()).output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        # A gradient that will be differentiated again must come from PyTorch.
        uses_kernel = wanted[0] and not torch.is_grad_enabled() and not transforms_active()
        wanted[0] &= not uses_kernel
        geometry = (1, 1), ctx.padding, (1, 1), False, (0, 0), 1
        gradients = list(
            torch.ops.aten.convolution_backward(
                grad_output, x, weight, weight.shape[:1], *geometry, wanted
            )
        )
        if uses_kernel:
            filters = pack_filters(weight, (1, 1), ctx.padding, x.shape[2:], gradient=True)
            gradients[0] = convolution(grad_output, filters).output
        return *gradients, None
