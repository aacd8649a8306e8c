"""Reads from a function's bytecode which outer values it uses, and which it changes."""

import argparse
import dis
import functools
import inspect
import os
import site
import sys
import sysconfig
import types
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch import Tensor

# A variable, then the attributes and constant keys that lead into it: ("args", ".eps").
Route = tuple[Any, ...]

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *(*site.getsitepackages(), site.getusersitepackages()),
    f"{Path(__file__).parents[1]}{os.sep}",
    "<frozen",
)
_MUTATORS = {"append", "appendleft", "extend", "insert", "pop", "popleft", "remove", "clear"}
_MUTATORS |= {"update", "setdefault", "write", "put", "add_scalar"}
_MUTATORS |= {name for name in dir(Tensor) if name.endswith("_") and not name.startswith("_")}
# What these methods assign is state or a cache, and no setting.
_CALLED_AT_WORK = {"__call__", "forward", "__getitem__", "step", "load_state_dict"}
_CALLED_AT_WORK |= {"prepare", "updates", "objective"}
_CONSTANTS = ("LOAD_CONST", "LOAD_SMALL_INT")


def is_library_file(name: str) -> bool:
    return name.startswith(_LIBRARIES) or "site-packages" in Path(name).parts


def own_classes(kind: type) -> list[type]:
    """The class and those of its bases that the user wrote."""

    def is_own(base: type) -> bool:
        if _is_standard(base):
            return False
        file = getattr(sys.modules.get(_package_of(base)), "__file__", None)
        return not (file and is_library_file(file))

    return [base for base in kind.__mro__ if is_own(base)]


def holds_settings(kind: type) -> bool:
    """Python's own objects, such as loggers, files and locks, hold none."""
    return kind in (types.SimpleNamespace, argparse.Namespace) or not _is_standard(kind)


def _is_standard(kind: type) -> bool:
    return _package_of(kind) in sys.stdlib_module_names


def _package_of(kind: type) -> str:
    return str(kind.__module__).partition(".")[0]


def instructions(code: types.CodeType) -> list[Any]:
    """What the code does, without its file, line numbers and docstring."""
    return [
        (op.opname, instructions(op.argval) if inspect.iscode(op.argval) else op.argval)
        for op in _operations(code)
    ]


def _operations(code: types.CodeType) -> list[dis.Instruction]:
    ops = [op for op in dis.get_instructions(code) if op.opname not in ("EXTENDED_ARG", "NOP")]
    # Python 3.11 leaves the names of a call's keywords unresolved.
    return [
        op._replace(argval=code.co_consts[op.arg or 0]) if op.opname == "KW_NAMES" else op
        for op in ops
    ]


def values_read(function: Any, *, with_globals: bool = True) -> dict[str, Any]:
    """The values of its closure and globals that `function` reads and does not change."""
    outer = dict(function.__globals__) if with_globals else {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            outer[name] = cell.cell_contents
    uses = list(_uses(function.__code__, function.__code__.co_freevars, with_globals))
    changed = [route for route, how in uses if how != "read"]
    return {
        "".join(map(str, route)): _followed(outer[route[0]], route[1:])
        for route, _ in uses
        if route[0] in outer and not any(_overlap(route, other) for other in changed)
    }


def changing_attributes(kind: type) -> tuple[frozenset[str], bool]:
    """The counters, logs and caches that its methods keep, and whether the user wrote it."""
    return _changing_attributes(kind)


@functools.lru_cache(maxsize=1024)
def _changing_attributes(kind: Any) -> tuple[frozenset[str], bool]:
    found = set()
    for base in (base for base in kind.__mro__ if not _is_standard(base)):
        for name, method in vars(base).items():
            if not inspect.isfunction(method) or "init" in name:
                continue
            code = getattr(inspect.unwrap(method), "__code__", method.__code__)
            is_hot = name in _CALLED_AT_WORK
            if is_library_file(code.co_filename) and not is_hot:
                continue
            for route, how in _uses(code, code.co_varnames[:1], False):
                if len(route) > 1 and (how == "changed" or (how == "assigned" and is_hot)):
                    found.add(str(route[1])[1:])
    return frozenset(found), bool(own_classes(kind))


def _overlap(one: Route, other: Route) -> bool:
    return one[: len(other)] == other[: len(one)]


def _followed(value: Any, steps: Route) -> Any:
    """As far as the steps lead."""
    for step in steps:
        try:
            value = getattr(value, step[1:]) if isinstance(step, str) else value[step[0]]
        except Exception:
            break
    return value


def _uses(
    code: types.CodeType, names: Collection[str], with_globals: bool
) -> Iterator[tuple[Route, str]]:
    """Each use of these variables, or of a global, as "read", "assigned" or "changed"."""
    ops = _operations(code)
    for place, op in enumerate(ops):
        if inspect.iscode(op.argval):
            inner = [name for name in names if name in op.argval.co_freevars]
            yield from _uses(op.argval, inner, with_globals)
        name = op.argval[-1] if "FAST" in op.opname and isinstance(op.argval, tuple) else op.argval
        is_variable = ("DEREF" in op.opname or "FAST" in op.opname) and name in names
        if is_variable or (with_globals and op.opname.endswith("_GLOBAL")):
            is_load = "LOAD" in op.opname
            yield _use((name,), ops[place + 1 :]) if is_load else ((name,), "changed")


def _use(route: Route, ops: Sequence[dis.Instruction]) -> tuple[Route, str]:
    """What `ops` do with the value at `route`, which is on top of the stack."""
    first, second = ops[0], ops[min(1, len(ops) - 1)]
    if first.opname in ("LOAD_ATTR", "LOAD_METHOD"):
        if first.argval in _MUTATORS:
            return route, "changed"
        return _use((*route, f".{first.argval}"), ops[1:])
    if first.opname == "STORE_ATTR":
        return (*route, f".{first.argval}"), "assigned"
    if first.opname in ("COPY", "DUP_TOP") and second.opname == "LOAD_ATTR":  # a.b += c
        return (*route, f".{second.argval}"), "changed"
    is_constant = first.opname in _CONSTANTS
    if is_constant and (second.opname == "BINARY_SUBSCR" or second.argrepr == "[]"):
        return _use((*route, (first.argval,)), ops[2:])
    above = 0  # Values on the stack above ours.
    for place, op in enumerate(ops):
        is_copy = op.opname == "DUP_TOP_TWO" or (op.opname, op.arg) == ("COPY", 2)
        if above == 1 and (op.opname == "STORE_SUBSCR" or is_copy):  # a[b] = c, a[b] += c
            is_item = is_constant and place == 1
            is_comparison = ops[place - 1].opname == "SWAP"  # a < b < c
            if not is_comparison:
                return ((*route, (first.argval,)) if is_item else route), "changed"
        above += dis.stack_effect(op.opcode, op.arg, jump=False)
        if above <= 0:
            break
    return route, "read"
