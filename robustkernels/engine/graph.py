"""A model's forward and backward pass as a list of operations, for any batch size."""

import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch


@dataclass(frozen=True)
class PerSample:
    """A size that is this many times the batch size."""

    count: int


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One call. Its arguments may hold other nodes and `PerSample` sizes, also in lists."""

    op: Any
    args: list[Any]
    kwargs: dict[str, Any] = field(default_factory=dict)
    is_backward: bool = False
    # As the model itself gave them, if the result is a tensor.
    shape: list[Any] = field(default_factory=list)
    strides: list[Any] = field(default_factory=list)
    dtype: torch.dtype | None = None

    def become(self, op: Callable[..., Any], *args: Any) -> None:
        """From now on the same value is computed by `op(*args)`."""
        self.op, self.args, self.kwargs = op, list(args), {}

    def inputs(self) -> list["Node"]:
        return list(_nodes_in([*self.args, *self.kwargs.values()]))

    @property
    def sample_bytes(self) -> int:
        count = self.dtype.itemsize if self.dtype else 0
        for size in self.shape:
            count *= size.count if isinstance(size, PerSample) else size
        return count


def _nodes_in(values: Iterable[Any]) -> Iterator[Node]:
    for value in values:
        if isinstance(value, Node):
            yield value
        elif isinstance(value, list):
            yield from _nodes_in(value)


@dataclass
class Graph:
    """`nodes` lead from `x` to `logits`, and on from `grad_output` to `gradient`."""

    nodes: list[Node]
    x: Node
    logits: Node
    grad_output: Node
    gradient: Node

    def prune(self) -> dict[Node, list[Node]]:
        """Drops the nodes that nothing needs, and returns the users of each that is left."""
        users: dict[Node, list[Node]] = defaultdict(list)
        for result in (self.logits, self.gradient):
            users[result].append(Node(None, [result]))
        for node in reversed(self.nodes):
            if node in users:
                for source in node.inputs():
                    users[source].append(node)
        self.nodes = [node for node in self.nodes if node in users]
        return users


class _Step(NamedTuple):
    op: Callable[..., Any]
    arguments: list[Any]  # The last ones go by `keywords`.
    keywords: list[str]
    fills: list[tuple[int, int]]  # Which argument comes from which slot.
    slot: int
    frees: list[int]


def _listed(*values: Any) -> list[Any]:
    return list(values)


class Program:
    """Runs the nodes that lead from `inputs` to `outputs`, and frees each value after its use."""

    def __init__(self, nodes: list[Node], inputs: Sequence[Node], outputs: Sequence[Node]) -> None:
        self._slots = {node: slot for slot, node in enumerate(inputs, 1)}  # 0 is the batch size.
        self._first_free = len(inputs) + 1
        self._steps: list[_Step] = []
        needed = set(outputs)
        for node in reversed(nodes):
            if node in needed and node not in self._slots:
                needed.update(node.inputs())
        for node in nodes:
            if node in needed and node not in self._slots:
                self._slots[node] = self._add(node.op, node.args, node.kwargs)
        self._outputs = [self._slots[node] for node in outputs]
        last_reader = {slot: step for step in self._steps for _, slot in step.fills}
        for slot, step in last_reader.items():
            if slot not in self._outputs:
                step.frees.append(slot)

    def _add(self, op: Callable[..., Any], args: list[Any], kwargs: dict[str, Any]) -> int:
        arguments, fills = [*args, *kwargs.values()], []
        for position, value in enumerate(arguments):
            if isinstance(value, Node):
                fills.append((position, self._slots[value]))
            elif isinstance(value, PerSample):
                fills.append((position, self._add_size(value.count)))
            elif isinstance(value, list) and any(isinstance(v, Node | PerSample) for v in value):
                fills.append((position, self._add(_listed, value, {})))
        for position, _ in fills:
            arguments[position] = None
        return self._append(op, arguments, list(kwargs), fills)

    def _add_size(self, count: int) -> int:
        return 0 if count == 1 else self._append(operator.mul, [None, count], [], [(0, 0)])

    def _append(self, op: Any, arguments: list[Any], keywords: list[str], fills: Any) -> int:
        slot = self._first_free + len(self._steps)
        self._steps.append(_Step(op, arguments, keywords, fills, slot, []))
        return slot

    def __call__(self, samples: int, *inputs: Any) -> list[Any]:
        values = [samples, *inputs, *[None] * len(self._steps)]
        for op, template, keywords, fills, slot, frees in self._steps:
            arguments = template.copy()
            for position, source in fills:
                arguments[position] = values[source]
            if keywords:
                named = dict(zip(keywords, arguments[-len(keywords) :], strict=True))
                values[slot] = op(*arguments[: -len(keywords)], **named)
            else:
                values[slot] = op(*arguments)
            for source in frees:
                values[source] = None
        return [values[slot] for slot in self._outputs]
