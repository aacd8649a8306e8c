"""Records the operations of one forward and backward pass, below autograd.

At that level a custom gradient, a tensor hook and a path that only grad mode takes are operations
like any other, so the record holds the model's own gradient.
"""

import functools
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from robustkernels._utils.torch_private import OperatorMode, schema_of, without_function_modes
from robustkernels.engine.graph import Node

_READS_VALUES = "the model's Python code reads the values of its activations"
_WRITES_PART = "the model writes into a part of an activation"
_VIEW = torch.ops.aten.view.default
# These reach a tensor's memory without an operation.
_EXPORTS = frozenset(["__array__", "__dlpack__", "data_ptr", "numpy", "tolist"])


class Refusal(Exception):
    """Why the model can have no fast copy, in a user's words."""


class OpFacts(NamedTuple):
    name: str
    arguments: list[Any]
    writes: list[int]
    is_view: bool
    is_random: bool
    is_data_dependent: bool
    reads_only_shape: bool  # Such as zeros_like.


@functools.cache
def facts_of(op: Any) -> OpFacts:
    schema = schema_of(op)
    name = schema.name.removeprefix("aten::")
    aliases = [argument.alias_info for argument in schema.arguments]
    return OpFacts(
        name,
        schema.arguments,
        [i for i, alias in enumerate(aliases) if alias and alias.is_write],
        op.is_view or name in ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes"),
        torch.Tag.nondeterministic_seeded in op.tags,
        bool({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags)),
        name.startswith("new_") or name.endswith("_like"),
    )


def _draws_numbers(facts: OpFacts, args: Any, kwargs: dict[str, Any]) -> bool:
    """Attention and recurrent layers count as random even with their dropout off."""
    for i, argument in enumerate(facts.arguments):
        if argument.name in ("dropout_p", "dropout", "train", "training"):
            value = args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
            if value == 0:
                return False
    return True


@dataclass(slots=True)
class _Memory:
    values: dict[object, Node]  # By the place and layout of a view. A write outdates all of them.
    is_the_models: bool = False  # It was there before the pass.
    varies: bool = False  # It depends on the input.
    was_read: bool = False
    written_whole: Node | None = None  # The last write, if any plain view can be made from it.


def _place(tensor: Tensor) -> object:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _is_whole(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


# Gives the result of the operation that will be a recorder's next node, without computing it.
Predict = Callable[[Any, int], Any]


class Recorder(OperatorMode):
    """A tensor that no recorded operation made appears in a node's arguments as it is."""

    def __init__(self, predict: Predict | None = None) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.results: list[Any] = []
        self.varying: set[Node] = set()
        self.is_backward = False
        self.refusal: str | None = None  # The model may catch the exception.
        self._memories: WeakKeyDictionary[object, _Memory] = WeakKeyDictionary()
        self._predict = predict

    def refuse(self, reason: str) -> None:
        self.refusal = self.refusal or reason
        raise Refusal(reason)

    def add_input(self, tensor: Tensor) -> Node:
        return self._add(Node(None, []), tensor, True)

    def varies(self, tensor: Tensor) -> bool:
        memory = self._memories.get(tensor.untyped_storage())
        return memory is not None and memory.varies

    def node_of(self, tensor: Tensor) -> Node | Tensor:
        memory = self._memories.get(tensor.untyped_storage())
        if memory is None or tensor.numel() == 0:
            return tensor
        node = memory.values.get(_place(tensor))
        if node is None and memory.varies:
            if memory.written_whole is None or not _is_whole(tensor):
                self.refuse(_WRITES_PART)
            reshaped = Node(_VIEW, [memory.written_whole, list(tensor.shape)], {}, self.is_backward)
            node = self._add(reshaped, tensor, True, True)
        return tensor if node is None else node

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with without_function_modes():  # Or each look at a tensor would go through Python.
            return self._record(op, types, args, kwargs or {})

    def _record(self, op: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        facts = facts_of(op)
        if facts.name == "detach":
            return op(*args)
        if types:
            self.refuse("the model uses a subclass of Tensor")
        if facts.is_random and _draws_numbers(facts, args, kwargs):
            self.refuse("the model draws random numbers")
        named = {name: self._recorded(value) for name, value in kwargs.items()}
        node = Node(op, self._recorded(args), named, self.is_backward)
        varies = not facts.reads_only_shape and not self.varying.isdisjoint(node.inputs())
        if varies:
            self._check_varying(facts, args, kwargs)
        if facts.writes:
            self._outdate(node, facts, args, varies)
        if varies and self._predict and not facts.is_view:
            result = args[0] if facts.writes else self._predict(op, len(self.nodes))
        else:
            result = op(*args, **kwargs)
        if facts.name == "lift_fresh":  # torch.tensor() has made it, out of sight.
            self._memories[result.untyped_storage()] = _Memory({})
            return result
        if facts.is_view and isinstance(result, Tensor) and _place(result) == _place(args[0]):
            return result
        if varies and facts.name.startswith("as_strided"):  # Autograd's way to undo a view.
            if not (facts.is_view and _is_whole(args[0]) and _is_whole(result)):
                self.refuse(_WRITES_PART if self.is_backward else "the model uses as_strided")
            node.become(_VIEW, node.args[0], list(result.shape))
        self._add(node, result, varies, facts.is_view)
        if isinstance(result, list | tuple):
            for i, part in enumerate(result):
                item = Node(operator.getitem, [node, i], {}, self.is_backward)
                self._add(item, part, varies, facts.is_view)
        return result

    def _recorded(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self.node_of(value)
        if isinstance(value, list | tuple):
            return [v if type(v) is int else self._recorded(v) for v in value]
        return value

    def _check_varying(self, facts: OpFacts, args: Any, kwargs: dict[str, Any]) -> None:
        is_plain_index = facts.name == "index" and not any(
            index.dtype in (torch.bool, torch.uint8) and self.varies(index)
            for index in _tensors_in(args[1])
        )
        if facts.is_data_dependent and not is_plain_index:
            self.refuse(_READS_VALUES)
        for tensor in _tensors_in([*args[bool(facts.writes) :], *kwargs.values()]):
            if memory := self._memories.get(tensor.untyped_storage()):
                memory.was_read = True

    def _outdate(self, node: Node, facts: OpFacts, args: Any, varies: bool) -> None:
        if facts.writes != [0] or not isinstance(args[0], Tensor):
            self.refuse(f"the model's operation {facts.name} writes to its arguments")
        memory = self._memories.get(args[0].untyped_storage())
        if memory is None or memory.is_the_models or (memory.was_read and not memory.varies):
            return self.refuse("the model changes its own state as it runs")
        memory.values.clear()
        memory.varies |= varies
        memory.written_whole = node if _is_whole(args[0]) else None

    def _add(self, node: Node, result: Any, varies: bool, is_view: bool = False) -> Node:
        self.nodes.append(node)
        self.results.append(_outline(result) if varies else result)
        if varies:
            self.varying.add(node)
        if isinstance(result, Tensor):
            node.shape, node.strides = list(result.shape), list(result.stride())
            node.dtype, storage = result.dtype, result.untyped_storage()
            memory = self._memories.setdefault(storage, _Memory({}, is_view, varies))
            memory.values[_place(result)] = node
        return node


def _outline(result: Any) -> Any:
    """Without its memory, so that a record holds no more than the pass itself."""
    if isinstance(result, list | tuple):
        return type(result)([None] * len(result))
    return result.device if isinstance(result, Tensor) else result


def _tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)


class PythonWatch(TorchFunctionMode):
    """Sees what happens above the recorder."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self.recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(func, "__name__", "") in _EXPORTS and self.recorder.varies(args[0]):
            self.recorder.refuse(_READS_VALUES)
        if func is functional.adaptive_avg_pool2d and args[1:] in ((1,), ((1, 1),), ([1, 1],)):
            return args[0].mean((-1, -2), keepdim=True)  # Its own form depends on the layout.
        return func(*args, **(kwargs or {}))
