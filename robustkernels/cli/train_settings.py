"""The settings of `robustkernels train`: each is a flag, and a key of a TOML file."""

import argparse
import difflib
import json
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from pathlib import Path
from typing import Any, Literal

from robustkernels._utils.imports import is_import_name
from robustkernels._utils.settings import Setting, keywords_of, setting, settings_of
from robustkernels.cli import inputs
from robustkernels.data import Augment
from robustkernels.data.npz import LAYOUTS
from robustkernels.training import METHODS, RECIPES, Recipe
from robustkernels.training.loop.options import FitOptions
from robustkernels.training.recipes.recipe import ATTACKS, LOSSES, method_class

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Values = dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class CommandSettings:
    """Those that only the command has.

    Args:
        data: a named set such as mnist or cifar10, an image folder, or an .npz of x and y.
        data_dir: the folder that holds a named data set.
        download: fetch a named data set that is not in --data-dir.
        grey: read an image folder as one channel, not RGB.
        size: resize the central square of an image folder's images to this.
        classes: the folders' order: sorted, numeric, NAME,NAME,... or a file of names.
        layout: of the x in an .npz: nhwc and nhw are made nchw.
        bounds: LOW and HIGH of the inputs, by default 0 1. A side is none, a number, an .npy file,
            or with commas one number for each channel or feature.
        scale: multiplies eps: one for each channel or feature, or an .npy file.
        mask: 0 where the attack may change nothing, else 1; given as --scale is.
        limit: use only this many of the training images, drawn at random.
        recipe: sets what is not given; by default PGD-AT, to suit the data.
        teacher: a checkpoint for ib; without it, a teacher is trained first.
        out: the run's folder; by default a new one in runs/.
        device: by default a GPU if there is one.
    """

    data: str
    data_dir: str | None = None
    download: bool = False
    grey: bool = False
    size: int | None = None
    classes: str | None = None
    layout: str | None = setting(None, choices=LAYOUTS)
    bounds: Sequence[str] | None = None
    scale: Sequence[str] | None = None
    mask: Sequence[str] | None = None
    limit: int | None = None
    recipe: str = setting("default", choices=RECIPES)
    teacher: str | None = None
    out: str | None = None
    device: Literal["cpu", "cuda"] | None = None


def _groups(method: object) -> dict[str, dict[str, Setting]]:
    """By the title that --help shows. A user's method adds its fields, and those of its parts."""
    own = [method_class(method)] if isinstance(method, str) and is_import_name(method) else []
    parts = [type(getattr(kind, name)) for kind in own for name in ("attack", "loss")]
    parts = [part for part in parts if is_dataclass(part)]
    owners: dict[str, list[type]] = {
        "data and run": [CommandSettings],
        "recipe": [Recipe],
        "training": [FitOptions, Augment],
        "method": [*own, *METHODS.values()],
        "attack and loss": [*parts, *ATTACKS.values(), *LOSSES.values()],
    }
    taken = {*keywords_of(CommandSettings), *keywords_of(FitOptions), *keywords_of(Augment)}
    taken |= {*settings_of(Recipe), "quiet", "file"} - {"eps"}
    for name in (name for kind in own for name in settings_of(kind) if name in taken):
        raise ValueError(f"{method} has a field {name}, which is a setting of train; rename it")
    groups: dict[str, dict[str, Setting]] = {title: {} for title in owners}
    for title, kinds in owners.items():
        for name, found in (item for kind in kinds for item in settings_of(kind).items()):
            if not any(name in group for group in groups.values()):
                groups[title][name] = found
    return groups


def _table(method: object) -> dict[str, Setting]:
    return {name: found for group in _groups(method).values() for name, found in group.items()}


def add_flags(parser: argparse.ArgumentParser, method: object) -> None:
    parser.allow_abbrev = False  # --step would pass for --steps or --step-size.
    for title, settings in _groups(method).items():
        group = parser.add_argument_group(title)
        group.conflict_handler = "resolve"  # The parser may have parsed before.
        for name, found in settings.items():
            how: Values = (
                dict(action=argparse.BooleanOptionalAction) if found.single is bool else {}
            )
            how |= dict(nargs="+") if found.item else {}
            how |= dict(metavar=f"{{{','.join(map(str, found.choices))}}}") if found.choices else {}
            text = found.help.replace("``", "").replace("%", "%%")
            group.add_argument(f"--{name.replace('_', '-')}", help=text, **how)


def from_flags(arguments: argparse.Namespace, method: object) -> Values:
    table = _table(method)
    given = {k: value for k, value in vars(arguments).items() if k in table and value is not None}
    return {k: _read(f"--{k.replace('_', '-')}", table[k], value) for k, value in given.items()}


def read_toml(path: Path) -> Values:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
        found = re.search(r"at line (\d+)", str(error))
        shown = f", in {lines[int(found[1]) - 1]!a:.80}" if found else ""
        raise ValueError(
            f"{path} is not TOML in UTF-8: {error}{shown}. Put text and fractions in quotes, as in "
            'eps = "8/255", and write paths with /'
        ) from error


def from_file(path: Path, method: object = None) -> Values:
    written, values = read_toml(path), {}
    table = _table(method or written.get("method"))
    for key, value in written.items():
        name = key.replace("-", "_")
        if name not in table:
            nearest = difflib.get_close_matches(name.lower(), table, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "see robustkernels train --help"
            raise ValueError(f"{path}: there is no setting {key!r}; {hint}")
        if name in values:
            raise ValueError(f"{path} sets {name} twice")
        values[name] = _read(f"{path}: {key}", table[name], value)
    return values


def as_toml(values: Values) -> bytes:
    # JSON spells these values as TOML does.
    lines = (f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in values.items())
    return "".join(lines).encode()


def _read(where: str, found: Setting, value: Any) -> Any:
    """A flag's text, or a value from a file, as the setting's type."""
    items = value if isinstance(value, list) else [value]
    if found.item is str:  # Such as bounds, which a file may give as numbers or lists of them.
        return [",".join(map(str, i)) if isinstance(i, list) else str(i) for i in items]
    is_name = found.single is str and any(str(item).isalpha() for item in items)
    try:
        if found.item and not is_name and not (found.single in (int, float) and len(items) == 1):
            return [_READERS[found.item](item) for item in items]
        if found.item and len(items) > 1:
            raise ValueError(f"it is one name or a list of numbers, not {value}")
        value = _READERS[found.single or str](items[0] if found.item else value)
        if found.choices and value not in found.choices and not is_import_name(str(value)):
            raise ValueError(f"{value!r} is not one of {', '.join(map(str, found.choices))}")
        return value
    except (ValueError, argparse.ArgumentTypeError) as error:
        raise ValueError(f"{where}: {error}") from None


def _whole(value: object) -> int:
    if not str(value).removeprefix("-").isdecimal():
        raise ValueError(f"{str(value)!r} is not a whole number")
    return int(str(value))


def _exactly(kind: type, name: str) -> Callable[[object], Any]:
    def read(value: object) -> Any:
        if not isinstance(value, kind):
            raise ValueError(f"{value!r} is not {name}")
        if value == "":
            raise ValueError("it is empty")
        return value

    return read


_READERS: dict[type, Callable[[Any], Any]] = {
    int: _whole,
    float: lambda value: inputs.number(str(value)),
    bool: _exactly(bool, "true or false"),
    str: _exactly(str, "text"),
}
