"""Gives a CPU's float32 layers to the convolution kernel, each with the steps that follow it."""

import operator
from typing import Any

import torch

from robustkernels import native
from robustkernels.engine.folding import Affine, Layer
from robustkernels.engine.graph import Graph, Node, PerSample
from robustkernels.engine.layout import is_view
from robustkernels.ops.convolution import Filters, choose_route, convolution, pack_filters

aten = torch.ops.aten


def fuse_layers(graph: Graph) -> list[str]:
    """Returns the route of each layer of the forward pass that the kernel took."""
    fusion = _Fusion(graph)
    for node in graph.nodes:
        if node not in fusion.taken and _fits_kernel(node):
            fusion.start_at(node)
    order = []
    for node in graph.nodes:
        order += [*fusion.ahead_of.get(node, []), node]
    graph.nodes = order
    return fusion.routes


def _fits_kernel(node: Node) -> bool:
    is_batch = len(node.shape) in (2, 4) and not any(
        isinstance(size, PerSample) or size == 0 for size in node.shape[1:]
    )
    return is_batch and node.dtype == torch.float32


def _pair(values: list[int]) -> tuple[int, int]:
    return values[0], values[-1]


def _filters_of(node: Node) -> Filters | None:
    layer: Layer = node.op
    if layer.groups != 1 or _pair(layer.dilation) != (1, 1):
        return None
    size = _pair((node if layer.is_gradient else node.args[0]).shape[2:] or [1])
    geometry = _pair(layer.stride), _pair(layer.padding), size
    if native.instruction_set() == "portable":  # Its plain product is slower than PyTorch's.
        shape = tuple(layer.weight.shape)
        if len(shape) == 2 or choose_route(shape, *geometry, layer.is_gradient) != "winograd":
            return None
    return pack_filters(layer.weight, *geometry, gradient=layer.is_gradient)


class _Fusion:
    """Follows a layer's result for as long as the steps are those of the kernel, in its order."""

    def __init__(self, graph: Graph) -> None:
        self.users = graph.prune()
        self.taken: set[Node] = set()
        self.ahead_of: dict[Node, list[Node]] = {}  # New nodes, by the old one that they precede.
        self.signs: dict[Node, Node] = {}  # Of each fused ReLU.
        self.routes: list[str] = []

    def start_at(self, node: Node) -> None:
        x = node.args[0] if node.args else None
        if not isinstance(x, Node):
            return
        if isinstance(node.op, Layer):
            if (filters := _filters_of(node)) is None:
                return
            if not node.is_backward:
                self.routes.append(filters.route)
            settings = {} if node.op.bias is None else {"bias": node.op.bias.contiguous()}
            last = node
            if (add := self._only_user(node)) and (other := self._other_term(add, node)):
                settings["residual"], last = other, add
                self.taken.add(add)
            self._finish(x, filters, settings, last, self._first_after(last))
        elif self._is_mask(node, x) or (
            # The result of a view may well not have its channels last.
            len(node.shape) == 4 and not is_view(x) and self._is_activation(node)
        ):
            self._finish(x, None, {}, None, node)

    def _only_user(self, node: Node) -> Node | None:
        users = self.users[node]
        return users[0] if len(users) == 1 and self._may_follow(users[0], node) else None

    def _may_follow(self, user: Node, node: Node) -> bool:
        is_alike = (user.is_backward, user.shape) == (node.is_backward, node.shape)
        return is_alike and user.dtype == node.dtype and user not in self.taken

    def _first_after(self, node: Node) -> Node | None:
        """The only user, or else a pre-activation beside which a shortcut reads the sum."""
        norms = (
            user
            for user in self.users[node]
            if isinstance(user.op, Affine) and not user.is_backward and self._may_follow(user, node)
        )
        return self._only_user(node) or next(norms, None)

    def _other_term(self, add: Node, node: Node) -> Any:
        if add.op is not aten.add.Tensor or add.kwargs.get("alpha", 1) != 1:
            return None
        other = add.args[1] if add.args[0] is node else add.args[0]
        is_alike = isinstance(other, Node) and (other.shape, other.dtype) == (add.shape, add.dtype)
        return other if is_alike else None

    def _is_activation(self, node: Node) -> bool:
        return node.op is aten.relu.default or isinstance(node.op, Affine)

    def _is_mask(self, node: Node, gradient: Node | None) -> bool:
        return (
            node.op is aten.threshold_backward.default
            and node.args[0] is gradient
            and node.args[1] in self.signs
            and node.args[2] == 0
            and node.shape == node.args[1].shape
        )

    def _finish(
        self,
        x: Node,
        filters: Filters | None,
        settings: dict[str, Any],
        total: Node | None,
        step: Node | None,
    ) -> None:
        """`total` is the value that the chain has reached, and `step` may be its next link."""
        chain: list[Node] = []

        def advance() -> Node | None:
            assert step is not None
            chain.append(step)
            return self._only_user(step)

        if step and self._is_mask(step, total or x):
            settings["mask"] = self.signs[step.args[1]]
            step = advance()
        # The kernel scales before it masks, which is the same unless there is a shift.
        if step and isinstance(step.op, Affine) and (step.op.shift is None or not chain):
            settings |= {"scale": step.op.scale, "shift": step.op.shift}
            step = advance()
        if step and step.op is aten.relu.default and "mask" not in settings:
            settings |= {"relu": True, "keep_signs": True}
            step = advance()
        keeps_sum = bool(chain and total and len(self.users[total]) > 1)
        may_add = chain and not keeps_sum and "relu" not in settings
        if step and may_add and (other := self._other_term(step, chain[-1])):
            settings["late_residual"] = other
            advance()

        last = chain[-1] if chain else total
        assert last is not None
        fused = Node(convolution, [x, filters], settings, last.is_backward)
        new = [fused]
        if "relu" in settings:
            new.append(Node(operator.getitem, [fused, 2], {}, last.is_backward))
            self.signs[last] = new[-1]
        if keeps_sum and total:
            settings["keep_sum"] = True
            total.become(operator.getitem, fused, 1)
        self.ahead_of[total if keeps_sum and total else last] = new
        last.become(operator.getitem, fused, 0)
        self.taken.update(chain)
