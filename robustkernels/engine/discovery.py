"""Finds the modules behind a callable, by following the names that its code mentions."""

import functools
import inspect
import itertools
import types
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from torch import nn

_MOST_ITEMS = 256  # Of one container, which may hold a whole data set.
_MOST_VALUES = 20_000
_OWN_LAYERS = ("torch.", "robustkernels.models.")

_Lead = tuple[object, frozenset[str]]  # A value, and the attribute names in use where it was met.


def modules_behind(model: object) -> list[nn.Module]:
    """The outermost modules that `model` is, or holds in closures, partials or attributes."""
    return _search(model)[0]


def tallies_behind(model: object) -> list[float]:
    """The numbers and lengths within reach of `model`. A pass that it counts or logs moves one."""
    return [
        value if isinstance(value, int | float) else len(value)
        for value in _search(model)[1]
        if isinstance(value, int | float | list | dict | set | deque)
    ]


def _search(model: object) -> tuple[list[nn.Module], list[object]]:
    """The outermost modules, and every value that was met."""
    roots: list[nn.Module] = []
    inside: set[int] = set()
    seen: dict[tuple[int, frozenset[str]], object] = {}  # Holding a value keeps its id.
    leads: list[_Lead] = [(model, frozenset())]
    while leads and len(seen) < _MOST_VALUES:
        value, names = leads.pop()
        if (id(value), names) in seen:
            continue
        seen[id(value), names] = value
        if isinstance(value, nn.Module) and id(value) not in inside:
            roots.append(value)
            for module in value.modules():
                inside.add(id(module))
                if not type(module).__module__.startswith(_OWN_LAYERS):
                    leads.append((module, frozenset(["forward"])))
        leads += _leads_from(value, names)
    return roots, list(seen.values())


def _leads_from(value: Any, names: frozenset[str]) -> Iterator[_Lead]:
    if isinstance(value, functools.partial):
        held = (value.func, *value.args, *value.keywords.values())
        yield from ((item, names | _names_in(value.func)) for item in held)
    elif isinstance(value, types.MethodType):
        yield value.__self__, names | {value.__name__} | _names_in(value)
    elif isinstance(value, types.FunctionType):
        outer = list(_outer_values(value))
        # A string may be an attribute's name, for `getattr`.
        texts = (item for item in (*outer, *value.__code__.co_consts) if isinstance(item, str))
        names = names.union(_names_in(value), filter(str.isidentifier, texts))
        yield from ((item, names) for item in outer)
    elif isinstance(value, list | tuple | Mapping):
        items = value.values() if isinstance(value, Mapping) else value
        yield from ((item, names) for item in itertools.islice(items, _MOST_ITEMS))
    elif isinstance(value, types.ModuleType):
        yield from ((m, names) for n in names if isinstance(m := vars(value).get(n), nn.Module))
    elif isinstance(value, nn.Module) or not type(value).__module__.startswith("torch"):
        yield from _attributes(value, names)


def _attributes(value: object, names: frozenset[str]) -> Iterator[_Lead]:
    """Those that are named, or that a named method of the object names in turn."""
    own, kind = getattr(value, "__dict__", {}), type(value)
    waiting = [*names, *([] if isinstance(value, nn.Module) else ["__call__"])]
    known, found = set(waiting), []
    while waiting:
        name = waiting.pop()
        member = own[name] if name in own else getattr(kind, name, None)
        if name.startswith("__") and name not in own and not inspect.isfunction(member):
            continue  # Python's own, such as `__dict__`, lead on to new objects without end.
        if isinstance(member, types.MemberDescriptorType):  # A slot.
            member = getattr(value, name, None)
        member = member.fget if isinstance(member, property) else member
        if member is not None and not _is_torch(member):
            found.append(member)
            waiting += _names_in(member) - known
            known.update(waiting)
    return ((member, frozenset(known)) for member in found)


def _outer_values(function: types.FunctionType) -> Iterator[object]:
    yield getattr(function, "__wrapped__", None)
    if _is_torch(function):
        return
    for cell in function.__closure__ or ():
        with suppress(ValueError):  # It is empty.
            yield cell.cell_contents
    yield from (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
    yield from (function.__globals__.get(name) for name in _names_in(function))


def _is_torch(member: object) -> bool:
    if not inspect.isfunction(member):
        return False
    return str(member.__globals__.get("__name__")).startswith(("torch.", "robustkernels.ops."))


def _names_in(function: object) -> frozenset[str]:
    code = getattr(function, "__code__", None) if inspect.isroutine(function) else None
    return frozenset() if code is None else _names_in_code(code)


@functools.lru_cache(maxsize=1024)
def _names_in_code(code: types.CodeType) -> frozenset[str]:
    inner = (_names_in_code(each) for each in code.co_consts if isinstance(each, types.CodeType))
    return frozenset(code.co_names).union(*inner)
