"""Turns records of a model's passes at three batch sizes into one graph for every size.

Two small batches show which sizes grow with the batch. The caller's own size is then rehearsed:
the model's Python runs, and its operations are compared with the graph's but not computed.
"""

import operator
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from robustkernels._utils.modules import Model
from robustkernels.engine.graph import Graph, Node, PerSample
from robustkernels.engine.recording import PythonWatch, Recorder, Refusal, facts_of

MIXES_SAMPLES = "the model mixes the samples of a batch"
DEPENDS_ON_SIZE = "what the model does depends on the batch size, or changes from call to call"
_NO_GRADIENT = "the model's output has no gradient with respect to its input"
# These give each sample the same values.
_FILLS = frozenset(["empty", "expand", "full", "ones", "repeat", "zeros"])
# These may be told the batch size, as in where the second half of torch.cat([x, x]) starts.
_TAKE_A_SIZE = ("native_group_norm", "slice", "split")
_RESHAPES = frozenset(["_reshape_alias", "_unsafe_view", "squeeze", "view"])


class Pass(NamedTuple):
    logits: Tensor
    grad_output: Tensor
    gradient: Tensor


@dataclass
class Trace:
    recorder: Recorder
    ends: list[Node]  # Those of a `Graph`.
    values: Pass


def probe_like(logits: Tensor) -> Tensor:
    """A gradient for the logits without any pattern. That of a third sample is zero."""
    numbers = torch.arange(logits.numel(), device=logits.device).view(logits.shape)
    probe = (numbers * 2.4 + 1).sin().to(logits.dtype)
    probe[2:3] = 0
    return probe


def run_pass(model: Model, x: Tensor, recorder: Recorder | None = None) -> tuple[Pass, list[Node]]:
    """Also returns the recorder's nodes for the input and for the gradient of the logits."""
    inputs: list[Node] = []

    def watched(start: Tensor) -> ExitStack:
        stack = ExitStack()
        if recorder is not None:
            inputs.append(recorder.add_input(start))
            stack.enter_context(PythonWatch(recorder))
            stack.enter_context(recorder)
        return stack

    leaf = x.detach().requires_grad_()
    with torch.enable_grad():
        with watched(leaf):
            logits = model(leaf.clone())
        if not logits.requires_grad:
            raise Refusal(_NO_GRADIENT)
        # Given tensors, `grad` would switch the watch off for the whole backward pass.
        output, source = get_gradient_edge(logits), get_gradient_edge(leaf)
    grad_output = probe_like(logits)
    if recorder is not None:
        recorder.is_backward = True
    with watched(grad_output), torch.autocast(x.device.type, enabled=False):
        (gradient,) = torch.autograd.grad([output], [source], [grad_output], allow_unused=True)
    if gradient is None:
        raise Refusal(_NO_GRADIENT)
    return Pass(logits.detach(), grad_output, gradient), inputs


def record(model: Model, x: Tensor, recorder: Recorder | None = None) -> Trace:
    recorder = recorder or Recorder()
    try:
        values, (source, grad_output) = run_pass(model, x, recorder)
    finally:
        if recorder.refusal:
            raise Refusal(recorder.refusal)
    logits, gradient = recorder.node_of(values.logits), recorder.node_of(values.gradient)
    if not (isinstance(logits, Node) and isinstance(gradient, Node) and logits in recorder.varying):
        raise Refusal(_NO_GRADIENT)
    return Trace(recorder, [source, logits, grad_output, gradient], values)


def _at(samples: int, two: list[int], three: list[int]) -> list[int]:
    return [max(a + (b - a) * (samples - 2), 0) for a, b in zip(two, three, strict=True)]


def rehearse(model: Model, x: Tensor, two: Trace, three: Trace) -> Trace:
    """The record of a pass on a batch like `x`. Its tensors all share memory that nothing fills."""
    pairs = list(zip(two.recorder.nodes, three.recorder.nodes, strict=True))
    layouts = [(_at(len(x), a.shape, b.shape), _at(len(x), a.strides, b.strides)) for a, b in pairs]
    sizes = [
        (1 + sum(max(n - 1, 0) * s for n, s in zip(*layout, strict=True))) * node.dtype.itemsize
        if node.dtype
        else 0
        for node, layout in zip(two.recorder.nodes, layouts, strict=True)
    ]
    memory = x.new_empty(max(sizes), dtype=torch.uint8).untyped_storage()

    def placeholder(index: int) -> Any:
        result = two.recorder.results[index]
        if isinstance(result, list | tuple):
            return type(result)(placeholder(index + 1 + i) for i in range(len(result)))
        if (dtype := pairs[index][0].dtype) is None:
            return result
        if result != x.device:
            return torch.zeros(layouts[index][0], dtype=dtype, device=result)
        return x.new_empty(0, dtype=dtype).set_(memory[: sizes[index]], 0, *layouts[index])

    def predict(op: Any, index: int) -> Any:
        if index >= len(pairs) or op is not pairs[index][0].op:
            recorder.refuse(DEPENDS_ON_SIZE)
        return placeholder(index)

    recorder = Recorder(predict)
    return record(model, placeholder(0), recorder)


class _Comparison:
    """Checks that another trace is the first one at another batch size."""

    def __init__(self, two: Trace, other: Trace, sizes: Callable[[int, int], Any]) -> None:
        if len(two.recorder.nodes) != len(other.recorder.nodes):
            raise Refusal(DEPENDS_ON_SIZE)
        self.twin = dict(zip(two.recorder.nodes, other.recorder.nodes, strict=True))
        self.sizes = sizes
        self.merged(two.ends, other.ends)

    def arguments(self, node: Node) -> tuple[list[Any], dict[str, Any]]:
        twin = self.twin[node]
        if node.op is not twin.op or node.kwargs.keys() != twin.kwargs.keys():
            raise Refusal(DEPENDS_ON_SIZE)
        kwargs = {name: self.merged(v, twin.kwargs[name]) for name, v in node.kwargs.items()}
        return self.merged(node.args, twin.args), kwargs

    def merged(self, a: Any, b: Any) -> Any:
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            return [x if x is y else self.merged(x, y) for x, y in zip(a, b, strict=True)]
        if isinstance(a, Node):
            is_same = self.twin[a] is b
        elif isinstance(a, Tensor):
            is_same = isinstance(b, Tensor) and _are_equal(a, b)
        elif type(a) is int and type(b) is int and a != b:
            return self.sizes(a, b)
        else:
            is_same = type(a) is type(b) and (a == b or (a != a and b != b))
        if not is_same:
            raise Refusal(DEPENDS_ON_SIZE)
        return a


def _are_equal(a: Tensor, b: Tensor) -> bool:
    if a is b or (a.numel() == 0 and b.numel() == 0):
        return True
    return a.dtype == b.dtype and (a.is_set_to(b) or torch.equal(a, b))


def _scaling(samples: int) -> Callable[[int, int], PerSample]:
    def per_sample(at_two: int, at_samples: int) -> PerSample:
        if at_two % 2 or at_two * samples != 2 * at_samples:
            raise Refusal(DEPENDS_ON_SIZE)
        return PerSample(at_two // 2)

    return per_sample


def _fitted(two: list[int], three: list[int]) -> list[Any]:
    return [a if a == b else PerSample(b - a) for a, b in zip(two, three, strict=True)]


def _grows(values: list[Any]) -> bool:
    return any(isinstance(value, PerSample) for value in values)


def build_graph(model: Model, x: Tensor, two: Trace, three: Trace) -> Graph:
    """The graph of `two` and `three`, traces of that many samples, if it also holds for `x`."""
    comparison = _Comparison(two, three, _scaling(3))
    arguments = [comparison.arguments(node) for node in two.recorder.nodes]
    built: dict[Node, Any] = {}

    def translated(value: Any) -> Any:
        if isinstance(value, list):
            return [translated(each) for each in value]
        return built[value] if isinstance(value, Node) else value

    nodes: list[Node] = []
    records = zip(two.recorder.nodes, two.recorder.results, arguments, strict=True)
    for old, result, (args, kwargs) in records:
        twin = comparison.twin[old]
        kwargs = {name: translated(value) for name, value in kwargs.items()}
        node = Node(old.op, translated(args), kwargs, old.is_backward, dtype=old.dtype)
        node.shape = _fitted(old.shape, twin.shape)
        node.strides = _fitted(old.strides, twin.strides)
        if _is_computed(node, old in two.recorder.varying):
            built[old] = _simplified(node)
            nodes += [node] if built[old] is node and node.op else []
        else:
            built[old] = result.detach() if isinstance(result, Tensor) else result

    if len(x) > 3:
        rehearsal = _Comparison(two, rehearse(model, x, two, three), _scaling(len(x)))
        for old, expected in zip(two.recorder.nodes, arguments, strict=True):
            if _growing(rehearsal.arguments(old)[0]) != _growing(expected[0]):
                raise Refusal(DEPENDS_ON_SIZE)
    graph = Graph(nodes, *translated(two.ends))
    graph.prune()
    if any(map(_sums_up_the_batch, graph.nodes)):
        raise Refusal(MIXES_SAMPLES)
    return graph


def _sums_up_the_batch(node: Node) -> bool:
    if node.dtype is None or _grows(node.shape) or 0 in node.shape:
        return False
    # Some operators also return a workspace or the state of their dropout, as integers.
    return node.op is not operator.getitem or node.dtype.is_floating_point


def _growing(args: list[Any]) -> list[Any]:
    return [_growing(a) if isinstance(a, list) else isinstance(a, PerSample) for a in args]


def _is_computed(node: Node, varies: bool) -> bool:
    """False for a constant. Refuses what would tie a sample to its batch."""
    name = "" if node.op in (None, operator.getitem) else facts_of(node.op).name
    if _grows(node.args) and not name.startswith(_TAKE_A_SIZE):
        raise Refusal(DEPENDS_ON_SIZE)
    if node.dtype is None:
        return varies or bool(node.inputs())
    if not _grows(node.shape):
        return varies
    if name and not node.inputs() and name.removeprefix("new_") not in _FILLS:
        raise Refusal("the model treats a sample by its position in the batch")
    return True


def _simplified(node: Node) -> Any:
    """The same value from an operation that writes to nothing and takes any memory layout."""
    if node.op in (None, operator.getitem):
        return node
    facts = facts_of(node.op)
    if facts.name == "clone":
        return node.args[0]
    source = node.args[1] if facts.name == "copy_" else None
    if isinstance(source, Node) and (source.shape, source.dtype) == (node.shape, node.dtype):
        return source
    if facts.name in _RESHAPES and node.op is not torch.ops.aten.view.dtype:
        node.become(torch.reshape, node.args[0], node.shape)
    elif facts.writes:
        sources = [node.args[0], *node.inputs()]
        twin = _OUT_OF_PLACE.get(node.op)
        if twin and all(source.dtype == node.dtype for source in sources):
            node.op = twin
        else:
            node.args.insert(0, node.op)
            node.op = _on_a_clone
    return node


def _on_a_clone(op: Callable[..., Tensor], tensor: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    return op(tensor.clone(), *args, **kwargs)


_OUT_OF_PLACE = {
    getattr(getattr(torch.ops.aten, f"{name}_"), form): getattr(getattr(torch.ops.aten, name), form)
    for names, form in (
        ("add div mul sub", "Tensor"),
        ("elu hardsigmoid hardswish hardtanh leaky_relu relu sigmoid silu", "default"),
    )
    for name in names.split()
}
