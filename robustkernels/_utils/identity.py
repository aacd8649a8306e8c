"""What a resumed job must share with the saved one, as JSON that is the same in every process."""

import dataclasses
import enum
import functools
import hashlib
import inspect
import json
import math
import numbers
import os
import types
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Set
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from robustkernels._utils import bytecode
from robustkernels._utils.modules import SET_APART, unwrap_model
from robustkernels._utils.torch_private import hooks_of

_LONGEST = 4000  # Characters of JSON. A longer identity becomes its digest.
_DEEPEST = 48
_ELEMENTS_AT_ONCE = 1 << 22


def digest(*tensors: Tensor | np.ndarray) -> str:
    """Of the types, shapes and values, whatever the device and the layout in memory."""
    total = hashlib.sha256()
    for tensor in tensors:
        if isinstance(tensor, Tensor) and nn.parameter.is_lazy(tensor):
            continue
        total.update(f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}".encode())
        if isinstance(tensor, np.ndarray):
            total.update(np.ascontiguousarray(tensor).reshape(-1).view(np.uint8).data)
        elif tensor.is_sparse or tensor.is_sparse_csr:  # Dense, it might not fit in memory.
            entries = tensor.detach().to_sparse_coo().coalesce()
            total.update(digest(entries.indices(), entries.values()).encode())
        elif not tensor.is_meta:
            dense = tensor.dequantize() if tensor.is_quantized else tensor.detach().to_dense()
            rows = torch.atleast_1d(dense)
            for part in rows.split(max(1, _ELEMENTS_AT_ONCE * len(rows) // max(1, rows.numel()))):
                flat = torch.empty(part.shape, dtype=part.dtype, device="cpu").copy_(part).flatten()
                total.update(flat.view(torch.uint8).numpy().data)
    return total.hexdigest()[:16]


def identity_of(value: object, *, weights: bool = True, apart: Iterable[object] = ()) -> Any:
    """JSON that is equal for values that compute the same, and that holds no address.

    A user's function or class counts with its code and the outer values that it reads, but not
    the counters and logs that it changes. Those of a library count by name.

    Args:
        value: a setting, a function, a model or any other object.
        weights: whether the values of a module's parameters and buffers count.
        apart: objects that count only by their class wherever they are met, such as the model
            that is being trained.
    """
    return _Describer(weights, apart).describe(value)


def check_same(saved: Mapping[str, Any], wanted: Mapping[str, Any], describe: str) -> None:
    """Raises ValueError at the first entry of `wanted` that `saved` does not share."""
    for name, value in wanted.items():
        before, now = saved.get(name), json.loads(json.dumps(value))
        if before != now:
            shown = _unlike(before, now), _unlike(now, before)
            raise ValueError(f"{describe} has {name} = {shown[0]:.200}, not {shown[1]:.200}")


def _unlike(value: Any, other: Any) -> str:
    """Those parts of `value` that `other` does not share."""
    if not isinstance(value, dict):
        return str(value)
    if "class" in value and (not isinstance(other, dict) or other.get("class") != value["class"]):
        return str(value["class"])
    other = other if isinstance(other, dict) else {}
    keys = [key for key in value | other if value.get(key, ...) != other.get(key, ...)]
    parts = ", ".join(f"{key}={_unlike(value.get(key, 'default'), other.get(key))}" for key in keys)
    return f"{value.get('class', '')}({parts})"


def _hashed(identity: object) -> str:
    return hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()[:16]


class _Describer:
    def __init__(self, weights: bool, apart: Iterable[object]) -> None:
        self._weights, self._depth = weights, 0
        self._seen: dict[int, tuple[object, Any]] = {}  # Holds each value, so no id is reused.
        self._seen |= {id(value): (value, type(value).__name__) for value in apart}
        self._apart = set(self._seen)

    def describe(self, value: Any) -> Any:
        if isinstance(value, enum.Enum):
            return str(value)
        if isinstance(value, np.generic):
            value = value.item()
        if value is None or isinstance(value, bool | str):
            return value
        if isinstance(value, numbers.Real):
            if isinstance(value, numbers.Integral) or float(value).is_integer():
                return int(value)  # type: ignore[call-overload]
            return float(value) if math.isfinite(value) else str(value)
        if id(value) not in self._seen and self._depth < _DEEPEST:
            self._seen[id(value)] = value, "..."  # What a cycle finds.
            self._depth += 1
            found = self._composite(value)
            self._depth -= 1
            if len(json.dumps(found)) > _LONGEST:
                found = f"{type(value).__name__} {_hashed(found)}"
            self._seen[id(value)] = value, found
        return self._seen.get(id(value), (None, "..."))[1]

    def _composite(self, value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            return self.describe(value.tolist())
        if isinstance(value, Tensor | np.ndarray):
            return f"tensor {digest(value)}"
        if isinstance(value, bytes | bytearray):
            return f"bytes {digest(np.frombuffer(value, np.uint8))}"
        if isinstance(value, os.PathLike):
            return os.fsdecode(value)
        if isinstance(value, nn.Module):
            inner = unwrap_model(value)
            return self._module(value) if inner is value else self.describe(inner)
        if isinstance(value, Mapping):
            return {str(self.describe(key)): self.describe(item) for key, item in value.items()}
        if isinstance(value, list | tuple | deque):
            return [self.describe(item) for item in value]
        if isinstance(value, Set):
            return sorted((self.describe(item) for item in value), key=_hashed)
        if isinstance(value, functools.partial):
            return self.describe({"function": value.func, "args": value.args, **value.keywords})
        if isinstance(value, types.MethodType):
            return {"method": value.__name__, "of": self.describe(value.__self__)}
        if isinstance(value, types.FunctionType):
            return self._function(value)
        if isinstance(value, type):
            return self._class(value)
        if isinstance(value, types.BuiltinMethodType) and not inspect.ismodule(value.__self__):
            return {"method": value.__name__, "of": self.describe(value.__self__)}
        if inspect.ismodule(value) or inspect.isbuiltin(value):
            return value.__name__
        return self._object(value)

    def _function(self, function: Any) -> Any:
        code = function.__code__
        if bytecode.is_library_file(code.co_filename):
            if hasattr(function, "__wrapped__"):
                return self.describe(function.__wrapped__)
            name = f"{function.__module__.partition('.')[0]}.{function.__qualname__}"
            made_with = self.describe(bytecode.values_read(function, with_globals=False))
            return f"{name} {_hashed(made_with)}" if made_with else name
        defaults = function.__defaults__, function.__kwdefaults__
        parts = bytecode.instructions(code), defaults, bytecode.values_read(function)
        return f"{function.__name__} {_hashed(self.describe(parts))}"

    def _class(self, kind: type) -> str:
        members = [
            {name: _inner(member) for name, member in vars(base).items() if _counts(name, member)}
            for base in bytecode.own_classes(kind)
        ]
        return f"{kind.__name__} {_hashed(self.describe(members))}" if members else kind.__name__

    def _object(self, value: Any) -> Any:
        kind = type(value)
        if dataclasses.is_dataclass(value):
            declared = {f.name: f.compare and f.init for f in dataclasses.fields(value)}
            is_frozen = kind.__dataclass_params__.frozen  # Then any other attribute is a cache.
            names = [*declared, *(() if is_frozen else getattr(value, "__dict__", ()))]
            names = [name for name in names if declared.get(name, True)]
            if kind.__module__.startswith("robustkernels."):  # So that a release can add a field.
                defaults = {f.name: self.describe(f.default) for f in dataclasses.fields(value)}
                held = self._attributes(value, names)
                changed = {k: v for k, v in held.items() if k not in defaults or v != defaults[k]}
                return {"class": self.describe(kind), **changed}
        elif isinstance(value, Iterator) or not bytecode.holds_settings(kind):
            is_plain = isinstance(value, torch.dtype | complex | range | slice)
            return repr(value) if is_plain else kind.__name__
        else:
            slots = (name for base in kind.__mro__ for name in vars(base).get("__slots__", ()))
            names = [*getattr(value, "__dict__", ()), *slots]
        return {"class": self.describe(kind), **self._attributes(value, names)}

    def _attributes(self, value: object, names: list[str]) -> dict[str, Any]:
        changing, is_own = bytecode.changing_attributes(type(value))
        kept = (name for name in names if name not in changing and not name.startswith("__"))
        shown = (name for name in kept if is_own or not name.startswith("_"))
        return {name: self.describe(getattr(value, name, None)) for name in shown}

    def _module(self, model: nn.Module) -> dict[str, Any]:
        layers = {name: self._layer(layer) for name, layer in _layers(model, "")}
        found = {"class": type(model).__name__, "layers": _hashed(layers)}
        if self._weights:
            changing = bytecode.changing_attributes(type(model))[0]
            tensors = [*model.named_parameters(), *model.named_buffers()]
            kept = [t for name, t in tensors if name not in changing and id(t) not in self._apart]
            found["weights"] = digest(*kept, *_quantised(list(model.state_dict().values())))
        return found

    def _layer(self, layer: nn.Module) -> list[Any]:
        self._seen.setdefault(id(layer), (layer, "..."))
        hooks = [self.describe(hook) for hook in hooks_of(layer)]
        if isinstance(layer, torch.jit.ScriptModule | torch.fx.GraphModule):
            return [getattr(layer, "code", None), hooks]
        names = [name for name in vars(layer) if name not in _OF_EVERY_MODULE]
        if type(layer).__module__.startswith("robustkernels."):
            names = [name for name in names if callable(vars(layer)[name])]
            hooks.append(layer.extra_repr())
        elif type(layer).__module__.startswith("torch."):
            # What a summary leaves out differs between versions, or follows from the weights.
            hooks.append(summary := layer.extra_repr())
            names = [name for name in names if not summary or callable(vars(layer)[name])]
        return [self.describe(type(layer)), self._attributes(layer, names), hooks]


_OF_EVERY_MODULE = {
    *vars(nn.Module()),
    "_compiled_call_impl",
    "class_names",
    "preprocessing",
    SET_APART,
}


def _layers(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    for child_name, child in module.named_children():
        yield from _layers(unwrap_model(child), f"{name}.{child_name}")


def _quantised(state: object) -> Iterator[Tensor]:
    """A quantised layer's weights are in its state_dict, but are no parameters."""
    if isinstance(state, Tensor) and state.is_quantized:
        yield state
    for item in state if isinstance(state, list | tuple) else ():
        yield from _quantised(item)


def _counts(name: str, member: object) -> bool:
    """Methods and settings, without what Python and dataclasses write into a class."""
    if inspect.isfunction(member):
        return name not in ("__repr__", "__eq__", "__hash__", "__annotate_func__")
    return not name.startswith("__") and name != "_abc_impl"


def _inner(member: Any) -> Any:
    if isinstance(member, property):
        return member.fget
    return member.__func__ if isinstance(member, staticmethod | classmethod) else member
