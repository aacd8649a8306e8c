"""Chooses between kernel and reference, and connects a kernel to autograd."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from robustkernels import native
from robustkernels._utils import torch_private
from robustkernels.reference.common import Branches

kernels = torch.ops.robustkernels


@functools.cache
def _warn_without_cuda_kernels() -> None:
    warnings.warn(
        "robustkernels has no kernels for this GPU, so its ops run in plain PyTorch, which is much "
        "slower. To build them for CUDA, put nvcc on PATH and install robustkernels again with "
        "`pip install --force-reinstall --no-deps --no-cache-dir`.",
        stacklevel=4,
    )


def has_kernel(tensor: Tensor) -> bool:
    """Whether a kernel serves `tensor`. The reference serves other devices and `torch.func`."""
    if tensor.is_cpu or (tensor.is_cuda and native.CUDA_LOADED):
        return not torch_private.transforms_active()
    if tensor.is_cuda and not torch.compiler.is_compiling():
        _warn_without_cuda_kernels()
    return False


def require_tensor(op: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{op}: {name} must be a tensor, not {type(value).__name__}")


def is_autocast(tensor: Tensor) -> bool:
    # Parsing a device's name costs more than the first test, which usually settles it.
    return torch_private.any_autocast_enabled() and torch.is_autocast_enabled(tensor.device.type)


def stack_branches(op: str, logits: Branches) -> Tensor:
    if isinstance(logits, Tensor):
        return logits
    if not isinstance(logits, Sequence) or not all(isinstance(z, Tensor) for z in logits):
        raise TypeError(f"{op}: logits must be a tensor or a sequence of tensors")
    if not logits or any(
        z.dim() != 2 or z.shape != logits[0].shape or z.device != logits[0].device for z in logits
    ):
        found = ", ".join(f"{list(z.shape)} on {z.device}" for z in logits) or "none"
        raise ValueError(f"{op}: logits must be equal [batch, classes] tensors, but are {found}")
    return torch.stack(list(logits), dim=1)


def fake(name: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Register the function that gives the shapes and dtypes of the kernel `name`."""
    names = [argument.name for argument in getattr(kernels, name).default._schema.arguments]

    def register(shapes: Callable[..., Any]) -> Callable[..., Any]:
        def checked(*arguments: Any) -> Any:
            # One meta tensor among real ones lands here too, and must not get empty results back.
            devices = {
                argument: str(value.device)
                for argument, value in zip(names, arguments, strict=True)
                if isinstance(value, Tensor)
            }
            if len(set(devices.values())) > 1:
                raise ValueError(f"{name}: the tensors must be on one device, but are {devices}")
            return shapes(*arguments)

        torch.library.register_fake(f"robustkernels::{name}", checked)
        return shapes

    return register


def working_dtype(*inputs: Tensor) -> torch.dtype:
    """The precision that the kernels compute in, for fake kernels."""
    return torch.float64 if any(t.dtype == torch.float64 for t in inputs) else torch.float32


def result_dtype(autocast: bool, *inputs: Tensor) -> torch.dtype:
    """The dtype that the kernels return, for fake kernels."""
    alike = all(t.dtype == inputs[0].dtype for t in inputs)
    return inputs[0].dtype if alike and not autocast else working_dtype(*inputs)


def fake_loss(reduction: str, autocast: bool, *inputs: Tensor) -> Tensor:
    shape = inputs[0].shape[:1] if reduction == "none" else ()
    return inputs[0].new_empty(shape, dtype=result_dtype(autocast, *inputs))


def reference_gradients(
    formula: Callable[..., Tensor], inputs: Sequence[Tensor], grad_output: Tensor
) -> list[Tensor | None]:
    """Gradients that can be differentiated again, which a kernel's cannot."""
    # Fresh views keep one input's gradient from flowing through another that depends on it.
    with torch.enable_grad():
        views = [each.view_as(each) for each in inputs]
        value = formula(*[view.double() for view in views])
    wanted = [view for view in views if view.requires_grad]
    recorded = torch.is_grad_enabled()
    found = iter(torch.autograd.grad(value, wanted, grad_output.double(), create_graph=recorded))
    return [next(found) if view.requires_grad else None for view in views]


def may_reuse_extra(ctx: Any, grad_output: Tensor) -> bool:
    """Whether backward may overwrite and return what forward saved: nobody will read it again.

    On large inputs a second buffer costs more in page faults than the kernels take.
    """
    return (
        getattr(ctx, "owns_extra", False)
        and not torch.compiler.is_compiling()
        and not torch_private.graph_is_kept()
        and not torch_private.is_legacy_batched(grad_output)
        and not torch_private.transforms_active()
    )


def differentiable(
    name: str,
    save: Callable[[Any, tuple[Any, ...], Tensor | None], None],
    backward: Callable[[Any, Tensor], tuple[Tensor | None, ...]],
) -> Callable[..., Tensor]:
    """Give autograd to the kernel `name`, which returns a value and perhaps a tensor for backward.

    `save(ctx, inputs, extra)` keeps what `backward(ctx, grad_output)` needs. The two serve both the
    registered op, which `torch.compile` traces, and an `autograd.Function`, which costs a third as
    much per eager call.
    """
    op = getattr(kernels, name).default
    kernel = op._op
    has_extra = len(op._schema.returns) == 2

    numbers = {i: a.name for i, a in enumerate(op._schema.arguments) if str(a.type) == "float"}
    first_number = min(numbers, default=len(op._schema.arguments))

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if has_extra:
            ctx.mark_non_differentiable(output[1])
        save(ctx, inputs, output[1] if has_extra else None)

    torch.library.register_autograd(
        op, lambda ctx, grad_output, *_: backward(ctx, grad_output), setup_context=setup_context
    )

    def forward(ctx: Any, *inputs: Any) -> Tensor:
        # PyTorch turns a tensor into the number that a schema asks for, and drops its gradient.
        if True in ctx.needs_input_grad[first_number:]:
            which = numbers[ctx.needs_input_grad.index(True, first_number)]
            raise TypeError(f"{name}: {which} must be a number, not a tensor that requires grad")
        with torch_private.below_autograd():
            value, extra = kernel(*inputs) if has_extra else (kernel(*inputs), None)
        save(ctx, inputs, extra)
        ctx.owns_extra = True
        return value

    function: Any = type(
        name.title().replace("_", ""),
        (torch.autograd.Function,),
        {"forward": staticmethod(forward), "backward": staticmethod(backward)},
    )
    # Function.apply adds only the handling of `torch.func`, which `has_kernel` has ruled out.
    apply = super(torch.autograd.Function, function).apply

    def call(*inputs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return op(*inputs)[0] if has_extra else op(*inputs)
        return apply(*inputs)

    return call
