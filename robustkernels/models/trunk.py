"""Cut a network into a trunk that returns the outputs of named layers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from robustkernels._utils.modules import in_mode


def cut_trunk(backbone: nn.Module, taps: Sequence[str]) -> fx.GraphModule:
    """A module that returns the output of each tap, in a tuple, and runs nothing else.

    It shares the layers that it needs with ``backbone``, which stays as it was.
    """
    layers = dict(backbone.named_modules())
    for tap in taps:
        if not tap or tap not in layers:
            top_level = ", ".join(name for name, _ in backbone.named_children())
            raise ValueError(f"MultiExit: the backbone has no layer {tap!r}; it has {top_level}")
    with in_mode(backbone, training=True):
        training = fx.GraphModule(backbone, _graph_to_taps(backbone, taps))
    with in_mode(backbone, training=False):
        trunk = fx.GraphModule(backbone, _graph_to_taps(backbone, taps), "Trunk")
    if training.code != trunk.code:
        raise ValueError(
            "MultiExit: the backbone's forward reads self.training before its last tap, which a "
            "trace would freeze; move that step into a layer, such as nn.Dropout"
        )
    return trunk


class _TapTracer(fx.Tracer):
    """Opens only the modules that contain a tap: the others may hold any Python."""

    def __init__(self, taps: Sequence[str]) -> None:
        super().__init__()
        self.taps = taps
        self.outputs: list[tuple[str, fx.Node]] = []

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        return not any(tap.startswith(f"{module_qualified_name}.") for tap in self.taps)

    def call_module(
        self,
        m: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        output = super().call_module(m, forward, args, kwargs)
        if (name := self.path_of_module(m)) in self.taps:
            # A copy, as the next layer may overwrite its input (an in-place ReLU does).
            self.outputs.append((name, torch.clone(output).node))  # type: ignore[attr-defined]
        return output


def _graph_to_taps(backbone: nn.Module, taps: Sequence[str]) -> fx.Graph:
    tracer = _TapTracer(taps)
    try:
        traced = tracer.trace(backbone)
    except (fx.proxy.TraceError, RuntimeError, TypeError) as error:
        raise ValueError(
            f"MultiExit: torch.fx cannot trace {type(backbone).__name__}.forward: {error}"
        ) from error
    ran = [name for name, _ in tracer.outputs]
    if ran != list(taps) or len(set(ran)) != len(ran):
        raise ValueError(
            "MultiExit: taps must each run once and be listed from shallow to deep; "
            f"got {list(taps)}, and the backbone ran {ran}"
        )

    outputs = [node for _, node in tracer.outputs]
    needed = set(outputs)
    for node in reversed(traced.nodes):
        if node in needed or (node < outputs[-1] and _is_in_place(backbone, node)):
            needed.update([node, *node.all_input_nodes])
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    for node in traced.nodes:
        if node in needed:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return graph


def _is_in_place(backbone: nn.Module, node: fx.Node) -> bool:
    """Whether the node may matter although nothing reads its result."""
    if node.op == "call_module":
        return bool(getattr(backbone.get_submodule(str(node.target)), "inplace", False))
    name = getattr(node.target, "__name__", str(node.target))
    return name.endswith("_") or bool(node.kwargs.get("inplace"))
