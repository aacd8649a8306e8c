"""Reads a class's settings from their one declaration: a field, and its line under `Args:`."""

import dataclasses
import functools
import inspect
import re
import types
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import suppress
from typing import Any, Concatenate, Literal, ParamSpec, TypeVar, cast

Keywords = ParamSpec("Keywords")
Result = TypeVar("Result")

_PLAIN = (bool, int, float, str)


@dataclasses.dataclass(frozen=True)
class Setting:
    """A keyword that can be typed as text: one value of type `single`, or a list of `item`."""

    help: str
    single: type | None
    item: type | None = None
    choices: Collection[Any] | None = None


def setting(default: Any, *, compare: bool = True, **about: Any) -> Any:
    """A field that has more to say than its type and default.

    Args:
        default: its value unless one is given.
        compare: whether a resumed job must share it.
        about: `choices`, or `flag`: the type that the command line reads, or None for no flag.
    """
    return dataclasses.field(default=default, compare=compare, metadata=about)


def keywords_of(owner: type) -> dict[str, Any]:
    """The default of each keyword: those that its constructor names, or else its fields."""
    parameters = list(inspect.signature(owner).parameters.values())
    named = {
        p.name: p.default for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)
    }
    if not any(p.kind == p.VAR_KEYWORD for p in parameters):
        return named
    return {f.name: getattr(owner, f.name, None) for f in _fields(owner).values() if f.init} | named


def settings_of(owner: type) -> dict[str, Setting]:
    """Those of its keywords that can be a flag or a key of a TOML file."""
    hints: dict[str, Any] = {}
    for annotated in (*reversed(owner.__mro__), inspect.getattr_static(owner, "__init__")):
        with suppress(NameError, TypeError):  # Then a default gives the type.
            hints |= typing.get_type_hints(annotated)
    helps, found = _documented(owner), {}
    for name, default in keywords_of(owner).items():
        about = getattr(_fields(owner).get(name), "metadata", {})
        kinds = list(_alternatives(about.get("flag", hints.get(name, type(default)))))
        lists = (k for k in kinds if (typing.get_origin(k) or k) in (Sequence, list, tuple))
        items = [next(iter(typing.get_args(kind)), float) for kind in lists]
        named = [v for k in kinds if typing.get_origin(k) is Literal for v in typing.get_args(k)]
        single, item = (
            next((kind for kind in options if kind in _PLAIN), None)
            for options in ([*kinds, *map(type, named)], items)
        )
        text = about.get("help") or helps.get(name, "")
        if single or item:
            found[name] = Setting(text, single, item, about.get("choices") or named or None)
    return found


def with_keywords_of(
    options: Callable[Keywords, Any],
) -> Callable[[Callable[..., Result]], Callable[Concatenate[Any, Any, Keywords], Result]]:
    """Shows the fields of `options` in place of `**options`, to `help` and to type checkers."""

    def decorate(function: Any) -> Any:
        own = inspect.signature(function)
        named = [p for p in own.parameters.values() if p.kind != p.VAR_KEYWORD]
        fields = inspect.signature(options).parameters.values()
        function.__signature__ = own.replace(parameters=[*named, *fields])
        helps = _documented(cast(type, options)).items()
        lines = "".join(f"    {name}: {text}\n" for name, text in helps)
        function.__doc__ = re.sub(
            r" +options: .*\n", lambda _: lines, inspect.getdoc(function) or ""
        )
        return function

    return decorate


def _fields(owner: type) -> dict[str, Any]:
    return {f.name: f for f in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else {}


def _alternatives(kind: Any) -> Iterator[Any]:
    is_union = typing.get_origin(kind) in (typing.Union, types.UnionType)
    yield from typing.get_args(kind) if is_union else [kind]


@functools.cache
def _documented(owner: type) -> dict[str, str]:
    """The entries under `Args:` in its docstring and those of its bases."""
    found = {}
    for base in reversed(owner.__mro__):
        section = inspect.cleandoc(base.__doc__ or "").partition("Args:\n")[2].split("\n\n")[0]
        for name, text in re.findall(r"^ {4}(\w+): (.*(?:\n {5,}.*)*)", section, re.M):
            found[name] = " ".join(text.split())
    return found
