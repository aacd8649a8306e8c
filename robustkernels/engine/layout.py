"""Memory layouts in a graph. Images have their channels last, where the model's may not have."""

from typing import Any

import torch
from torch import Tensor

from robustkernels._utils.torch_private import onednn_supports
from robustkernels.engine.folding import Layer
from robustkernels.engine.graph import Graph, Node
from robustkernels.engine.recording import facts_of

# Beside views and pointwise operations. With `_backward` or `_backward_data` they do too.
_TAKE_ANY_LAYOUT = frozenset(
    """_adaptive_avg_pool2d _log_softmax _softmax _to_copy adaptive_max_pool2d addmm amax
    avg_pool2d bmm cat constant_pad_nd convolution hardsigmoid hardswish hardtanh leaky_relu
    max_pool2d_with_indices mean mm native_layer_norm reflection_pad2d
    replication_pad2d roll select slice stack sum upsample_bilinear2d upsample_nearest2d""".split()  # noqa: SIM905
)


def channels_last_pays(device: torch.device, dtype: torch.dtype) -> bool:
    """On a GPU it is known to only for the half types. On a CPU it needs oneDNN's kernels."""
    if device.type != "cpu":
        return dtype.itemsize == 2
    return onednn_supports(dtype)


def _is_operator(node: Node) -> bool:
    return hasattr(node.op, "overloadpacket")


def is_view(node: Node) -> bool:
    return node.op is torch.reshape or (_is_operator(node) and facts_of(node.op).is_view)


def arrange_layouts(graph: Graph) -> None:
    """Operators that may rely on a layout get their inputs in the one that the model gave them."""
    order: list[Node] = []
    weights: dict[object, Tensor] = {}

    def restored(value: Any) -> Any:
        if not isinstance(value, Node) or len(value.shape) < 2 or 0 in value.strides:
            return value
        order.append(Node(_with_strides, [value, value.strides], {}, node.is_backward))
        return order[-1]

    for node in graph.nodes:
        if isinstance(node.op, Layer):
            weight = node.op.weight
            if weight.dim() == 4 and channels_last_pays(weight.device, weight.dtype):
                key = weight.data_ptr(), weight.shape, weight.stride()
                if key not in weights:
                    weights[key, "original"] = weight  # Keeps the address taken.
                    weights[key] = weight.to(memory_format=torch.channels_last)
                node.op.weight = weights[key]
        elif node.op is torch.ops.aten.slice_backward.default and len(node.shape) == 4:
            node.op = _slice_backward
        elif _is_operator(node) and not _takes_any_layout(node):
            node.args = [restored(value) for value in node.args]
            node.kwargs = {name: restored(value) for name, value in node.kwargs.items()}
        order.append(node)
    graph.nodes = order


def _takes_any_layout(node: Node) -> bool:
    name = facts_of(node.op).name.removesuffix("_data").removesuffix("_backward")
    is_plain_view = is_view(node) and not name.startswith("view")  # Not view_as_complex.
    return is_plain_view or name in _TAKE_ANY_LAYOUT or torch.Tag.pointwise in node.op.tags


def _with_strides(x: Tensor, strides: list[int]) -> Tensor:
    if list(x.stride()) == strides:
        return x
    return x.new_empty_strided(x.shape, strides).copy_(x)


def _slice_backward(gradient: Tensor, shape: list[int], dim: int, *cut: int) -> Tensor:
    """PyTorch's own always puts the channels first."""
    has_channels_last = gradient.stride(1) == 1
    layout = torch.channels_last if has_channels_last else torch.contiguous_format
    whole = torch.empty(shape, dtype=gradient.dtype, device=gradient.device, memory_format=layout)
    torch.ops.aten.slice(whole.zero_(), dim, *cut).copy_(gradient)
    return whole
