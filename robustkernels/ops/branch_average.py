from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from robustkernels import reference
from robustkernels.ops import dispatch
from robustkernels.reference.common import Branches

_backward_kernel = dispatch.kernels.branch_average_backward.default


@dispatch.fake("branch_average")
def _(logits: Tensor, autocast: bool) -> Tensor:
    return logits.new_empty(logits.shape[::2], dtype=dispatch.result_dtype(autocast, logits))


@dispatch.fake("branch_average_backward")
def _(grad_output: Tensor, logits: Tensor) -> Tensor:
    return logits.new_empty(logits.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], _: object) -> None:
    ctx.save_for_backward(inputs[0])


def _backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
    inputs = ctx.saved_tensors
    if torch.is_grad_enabled():
        return *dispatch.reference_gradients(reference.branch_average, inputs, grad_output), None
    return _backward_kernel(grad_output, inputs[0]), None


_forward = dispatch.differentiable("branch_average", _save, _backward)


def branch_average(logits: Branches) -> Tensor:
    """The log of the branches' mean softmax, which any loss or attack can treat as logits.

    The result is [B, C], and equals `logits.log_softmax(2).logsumexp(1) - math.log(N)`.

    Args:
        logits: [B, N, C], or a sequence of N tensors [B, C].
    """
    parts = logits if isinstance(logits, (list, tuple)) else (logits,)
    if has_torch_function(parts):  # This makes the op a leaf for torch.fx.
        return handle_torch_function(branch_average, parts, logits)
    stacked = dispatch.stack_branches("branch_average", logits)
    if not dispatch.has_kernel(stacked):
        return reference.branch_average(stacked)
    return _forward(stacked, dispatch.is_autocast(stacked))
