"""The folder of `robustkernels train`, and the file of settings in it."""

import itertools
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

from robustkernels._utils.files import replacing
from robustkernels.cli.train_settings import CommandSettings, Values, as_toml
from robustkernels.data import NAMES
from robustkernels.training import Recipe
from robustkernels.training.loop.folder import removed_if_refused
from robustkernels.training.recipes.train import holds_run

# The second is used where the first is a file of the user's.
_SETTINGS_FILES = ("settings.toml", "settings.used.toml")


def saved_settings(folder: Path) -> Path | None:
    files = (folder / name for name in reversed(_SETTINGS_FILES))
    return next(filter(Path.is_file, files), None) if holds_run(folder) else None


@contextmanager
def opened_folder(command: CommandSettings, recipe: Recipe, resume: bool) -> Iterator[Path]:
    """If the run is then refused, what this wrote is removed."""
    out = Path(command.out or "runs").expanduser()
    if command.data not in NAMES and out.resolve().is_relative_to(_whole_path(command.data)):
        raise ValueError(f"{out} is inside the data, where it would be a class; name another --out")
    with ExitStack() as stack:
        stack.enter_context(removed_if_refused([out], lambda: holds_run(out)))
        if not command.out:
            stem = f"{Path(command.data).stem}-{recipe.method.split(':')[-1]}"
            out = next(f for n in itertools.count(1) if _is_made(f := out / f"{stem}-{n}"))
            stack.callback(_remove_if_empty, out)
        if not holds_run(out):
            text = as_toml(_repeating(command, recipe))
            path = _free_name(out, text)
            stack.enter_context(removed_if_refused([path], lambda: holds_run(out)))
            if not path.exists():
                with replacing(path) as file:
                    file.write(text)
        elif not resume:
            raise FileExistsError(
                f"{out} holds a run already; pass --resume {out}, or another --out"
            )
        yield out


def _is_made(folder: Path) -> bool:
    folder.parent.mkdir(exist_ok=True)
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def _remove_if_empty(folder: Path) -> None:
    if not any(folder.iterdir()):
        folder.rmdir()


def _free_name(out: Path, text: bytes) -> Path:
    """`saved_settings` reads the last that exists, so that is the first that may be used."""
    paths = [out / name for name in _SETTINGS_FILES]
    for path in paths[os.path.lexists(paths[1]) :]:
        if not os.path.lexists(path) or (path.is_file() and path.read_bytes() == text):
            return path
    raise FileExistsError(f"a run would replace {paths[1]}; name another --out")


def _repeating(command: CommandSettings, recipe: Recipe) -> Values:
    """The whole recipe and whole paths, to give this run from any folder and in any version."""
    values = {name: value for name, value in asdict(command).items() if value} | recipe.given()
    for name in ("out", *(() if recipe.is_adversarial else ("eps", "eps_ramp"))):
        values.pop(name, None)
    for name in {"data", "data_dir", "teacher"} & set(values):
        if name != "data" or values[name] not in NAMES:
            values[name] = _whole_path(values[name])
    for name in {"bounds", "scale", "mask"} & set(values):
        values[name] = [_whole_path(v) if v.lower().endswith(".npy") else v for v in values[name]]
    if os.path.isfile(os.path.expanduser(values.get("classes", ""))):
        values["classes"] = _whole_path(values["classes"])
    return values


def _whole_path(path: str) -> str:
    return str(Path(path).expanduser().resolve())
