"""Splits nested state, such as an optimizer's, into JSON and named tensors."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor


def pack(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Adds the tensors in ``value`` to ``tensors``, and returns the rest as JSON."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        # Pairs, as the keys of a JSON object can only be strings.
        pairs = [[key, pack(item, f"{name}/{key}", tensors)] for key, item in value.items()]
        return {"counter" if isinstance(value, Counter) else "dict": pairs}
    if isinstance(value, tuple | list):
        items = [pack(item, f"{name}/{place}", tensors) for place, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    if value is None or isinstance(value, bool | int | float | str):
        return value
    raise TypeError(f"fit: a checkpoint cannot hold {name}, which is a {type(value).__name__}")


def unpack(packed: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(packed, list):
        return [unpack(item, tensors) for item in packed]
    if not isinstance(packed, dict):
        return packed
    ((kind, content),) = packed.items()
    if kind == "tensor":
        return tensors[content]
    if kind == "tuple":
        return tuple(unpack(content, tensors))
    items = {key: unpack(item, tensors) for key, item in content}
    return Counter(items) if kind == "counter" else items


def moved(value: Any, device: torch.device) -> Any:
    tensors: dict[str, Tensor] = {}
    packed = pack(value, "", tensors)
    return unpack(packed, {name: tensor.to(device) for name, tensor in tensors.items()})
