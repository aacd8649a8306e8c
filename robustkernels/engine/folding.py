"""Finds the layers with frozen weights in a graph, and folds BatchNorm into them."""

import operator
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from robustkernels.engine.graph import Graph, Node

aten = torch.ops.aten
_NORMS = (aten.native_batch_norm.default, aten.cudnn_batch_norm.default)


@dataclass(eq=False)
class Affine:
    """What BatchNorm does to each channel in eval mode. Its backward pass has no shift."""

    scale: Tensor
    shift: Tensor | None

    def __call__(self, x: Tensor) -> Tensor:
        # Unlike a product, this keeps the scale in float32 beside an `x` of a half type.
        mean, variance = self.scale.new_zeros(len(self.scale)), torch.ones_like(self.scale)
        return torch.native_batch_norm(x, self.scale, self.shift, mean, variance, False, 0, 0)[0]


@dataclass(eq=False)
class Layer:
    """A convolution or, if `weight` is a matrix, a linear layer; or else the gradient of one."""

    weight: Tensor
    bias: Tensor | None
    is_gradient: bool
    stride: list[int] = field(default_factory=lambda: [1, 1])
    padding: list[int] = field(default_factory=lambda: [0, 0])
    dilation: list[int] = field(default_factory=lambda: [1, 1])
    groups: int = 1

    def __call__(self, x: Tensor, forward_input: Tensor | None = None) -> Tensor:
        if self.weight.dim() == 2:
            weight = self.weight.t() if self.is_gradient else self.weight
            return torch.nn.functional.linear(x, weight, self.bias)
        geometry = self.stride, self.padding, self.dilation, False, [0], self.groups
        if not self.is_gradient:
            return torch.convolution(x, self.weight, self.bias, *geometry)
        wanted = True, False, False
        return aten.convolution_backward(x, forward_input, self.weight, None, *geometry, wanted)[0]


def fold_norms(graph: Graph) -> int:
    """Makes `Layer` and `Affine` nodes, and returns how many BatchNorm layers were folded."""
    scales: dict[object, Tensor] = {}
    for node in graph.nodes:
        if node.op is operator.getitem and node.args[1] == 0:
            _lift_first_result(node, node.args[0], scales)
        else:
            _lift(node)

    users, folded = graph.prune(), 0
    weights: dict[object, Tensor] = {}  # A layer and its gradient share theirs.

    def scaled(layer: Layer, scale: Tensor) -> Layer:
        weight = layer.weight
        key = weight.data_ptr(), weight.shape, weight.stride(), id(scale)
        if key not in weights:
            weights[key] = (weight * scale.view(-1, *[1] * (weight.dim() - 1))).to(weight.dtype)
        return replace(layer, weight=weights[key])

    originals = [node.op for node in graph.nodes]  # Keeps the addresses in the keys taken.
    for node, op in zip(graph.nodes, originals, strict=True):
        source = node.args[0] if node.args else None
        if not isinstance(source, Node):
            continue
        before = source.op
        if isinstance(op, Affine) and isinstance(before, Layer) and not before.is_gradient:
            if len(users[source]) == 1:
                layer = scaled(before, op.scale)
                bias = op.shift if layer.bias is None else op(layer.bias[None])[0]
                layer.bias = None if bias is None else bias.to(layer.weight.dtype)
                node.become(layer, *source.args)
                folded += 1
        elif isinstance(op, Layer) and op.is_gradient and _only_scales(before):
            node.become(scaled(op, before.scale), source.args[0], *node.args[1:])
    return folded


def _only_scales(op: Any) -> bool:
    return isinstance(op, Affine) and op.shift is None


def _are_frozen(*values: Any) -> bool:
    return not any(isinstance(value, Node) for value in values)


def _detached(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.detach()


def _lift(node: Node) -> None:
    op, args = node.op, node.args
    if op is aten.convolution.default and _are_frozen(*args[1:3]) and not args[6]:
        x, weight, bias, stride, padding, dilation, _, _, groups = args
        layer = Layer(weight.detach(), _detached(bias), False, stride, padding, dilation, groups)
        node.become(layer, x)
    elif op is aten.mm.default and _are_frozen(args[1]):
        weight = args[1].detach() if node.is_backward else args[1].detach().t()
        node.become(Layer(weight, None, node.is_backward), args[0])
    elif op is aten.addmm.default and _are_frozen(args[0], args[2]) and not node.kwargs:
        bias = args[0].detach()
        if list(bias.shape) == node.shape[1:]:
            node.become(Layer(args[2].detach().t(), bias, False), args[1])


def _lift_first_result(node: Node, call: Node, scales: dict[object, Tensor]) -> None:
    def scale_of(weight: Tensor | None, variance: Tensor, eps: float) -> Tensor:
        key = id(weight), id(variance), eps
        if key not in scales:
            wide = variance.to(torch.promote_types(variance.dtype, torch.float32))
            scale = (wide + eps).rsqrt_()
            scales[key] = scale if weight is None else scale.mul_(weight)
        return scales[key]

    op, args = call.op, call.args
    if op in _NORMS and not args[5] and _are_frozen(*args[1:5]):
        x, weight, bias, mean, variance, _, _, eps = args
        scale = scale_of(weight, variance, eps)
        shift = -mean * scale if bias is None else bias - mean * scale
        node.become(Affine(scale, shift), x)
    elif op is aten.native_batch_norm_backward.default and not args[7]:
        if _are_frozen(*args[2:5]):
            node.become(Affine(scale_of(args[2], args[4], args[8]), None), args[0])
    elif op is aten.convolution_backward.default and _are_frozen(args[2]) and not args[7]:
        gradient, x, weight, _, stride, padding, dilation, _, _, groups, _ = args
        layer = Layer(weight.detach(), None, True, stride, padding, dilation, groups)
        node.become(layer, gradient, x)
