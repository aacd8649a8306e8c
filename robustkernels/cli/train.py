"""`robustkernels train`."""

import argparse
import itertools
import shlex
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from robustkernels._utils.checks import check_counts
from robustkernels._utils.distributed import joined_ranks
from robustkernels._utils.files import replacing
from robustkernels._utils.identity import check_same
from robustkernels._utils.seeds import seeded
from robustkernels._utils.settings import keywords_of
from robustkernels.cli import inputs, train_settings
from robustkernels.cli.train_settings import CommandSettings, Values
from robustkernels.data import NAMES, DataSource, ImageSet
from robustkernels.models import load_checkpoint, load_weights
from robustkernels.training import Diversity, Epoch, Recipe, fit_recipe, named_recipe
from robustkernels.training.loop.folder import BEST, LAST
from robustkernels.training.recipes.train import holds_run

HELP = "Train a classifier, by default with PGD-AT. Flags override the file, and both the recipe."

_SETTINGS_FILE = "settings.toml"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file", nargs="?", type=Path, metavar="TOML", help="settings, with the flags' names as keys"
    )
    add("--resume", type=Path, metavar="DIR", help="go on with the run in DIR, or start it there")
    add("--quiet", action="store_true", help="show no progress bar")
    parser.set_defaults(add_flags=lambda words: train_settings.add_flags(parser, _method_in(words)))


def _method_in(words: Sequence[str]) -> object:
    """The flags depend on the method, so it is looked up before they are parsed."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for flag in ("--method", "--resume"):
        parser.add_argument(flag, nargs="?")
    found, rest = parser.parse_known_args(words)
    files = [Path(word) for word in rest if word.lower().endswith(".toml")]
    files += [Path(found.resume, _SETTINGS_FILE).expanduser()] if found.resume else []
    named = (train_settings.read_toml(file).get("method") for file in files if file.is_file())
    return found.method or next(filter(None, named), None)


def run(arguments: argparse.Namespace) -> None:
    with joined_ranks(True, "train", may_go_alone=False) as ranks:
        values = ranks.on_first(lambda: _read_settings(arguments))
        command, recipe = _split(values)
        view = argparse.Namespace(**vars(arguments) | asdict(command))
        if command.download and ranks.count > 1:  # One download, not one for each rank.
            ranks.on_first(lambda: _read_data(view)[1])
        device, (data, classes) = inputs.read_device(view), _read_data(view)
        model = _make_model(recipe, next(data.batches(1))[0][0], classes).to(device)
        teacher = _read_teacher(command.teacher, recipe) if command.teacher else None
        out = ranks.on_first(lambda: _open_folder(command, recipe, bool(arguments.resume)))
    if ranks.rank == 0:
        print(f"Training {recipe.model} with {recipe.method} in {out}", flush=True)
    options: Values = dict(resume=bool(arguments.resume), progress=not arguments.quiet)
    history = fit_recipe(model, data, recipe, teacher=teacher, out=out, **options)
    if ranks.rank == 0:
        print(_summary(history, command, recipe, out))


def _read_settings(arguments: argparse.Namespace) -> Values:
    folder, saved = arguments.resume and arguments.resume.expanduser(), {}
    if folder and holds_run(folder) and (folder / _SETTINGS_FILE).exists():
        saved = train_settings.from_file(folder / _SETTINGS_FILE)
    method = arguments.method or saved.get("method")
    given = train_settings.from_file(arguments.file, method) if arguments.file else {}
    given |= train_settings.from_flags(arguments, method or given.get("method"))
    if folder:
        if arguments.out and Path(arguments.out) != arguments.resume:
            raise ValueError("--resume names the run's folder, so leave --out out")
        given["out"] = str(folder)
    if "data" not in saved | given:
        found = f"{folder} holds no run, and " if folder else ""
        raise ValueError(f"{found}a new run needs --data")
    if saved:
        before, now = (_split(values)[1].identity() for values in (saved, saved | given))
        check_same(before, now, f"the run in {folder}")
    return saved | given


def _split(values: Values) -> tuple[CommandSettings, Recipe]:
    own = {name: value for name, value in values.items() if name in keywords_of(CommandSettings)}
    check_counts("train", 1, **{name: own[name] for name in ("size", "limit") if name in own})
    command, changes = CommandSettings(**own), {k: v for k, v in values.items() if k not in own}
    return command, named_recipe(command.recipe, command.data, **changes)


def _read_data(arguments: argparse.Namespace) -> tuple[DataSource, int]:
    arguments.split = "train" if arguments.data in NAMES else None
    data = inputs.read_data(arguments)
    if not len(data):
        raise ValueError(f"{arguments.data} holds no images")
    classes = int(data.labels.max()) + 1 if isinstance(data, ImageSet) else len(data.classes)
    if arguments.limit is None or arguments.limit >= len(data):
        return DataSource(data), classes
    # At random, as files are often sorted by class.
    return DataSource(data).split(arguments.limit)[1], classes


def _make_model(recipe: Recipe, image: torch.Tensor, classes: int) -> nn.Module:
    with seeded(inputs.seed(str(recipe.seed)), torch.device("cpu")):
        model = inputs.own_model(recipe.model)
        if model is None:
            return recipe.make_model(image.shape, classes).to(image.dtype)
    if recipe.variant or recipe.members:
        raise ValueError(f"variant and members are for our models; build them in {recipe.model}")
    if isinstance(recipe.make_method(model).loss, Diversity) and not hasattr(model, "branches"):
        raise ValueError(f"the diversity loss needs branches(x), which {recipe.model} lacks")
    inputs.check_fits(model.eval(), image, "the data")
    return model


def _read_teacher(path: str, recipe: Recipe) -> nn.Module:
    model = inputs.own_model(recipe.model)
    return load_checkpoint(path).model if model is None else load_weights(model, path)


def _open_folder(command: CommandSettings, recipe: Recipe, resume: bool) -> Path:
    out = Path(command.out).expanduser() if command.out else _new_folder(command, recipe)
    if not holds_run(out):
        # The whole recipe, so that the file still gives this run if a named recipe changes.
        values = {name: value for name, value in asdict(command).items() if value} | recipe.given()
        for name in ("out", *(() if recipe.is_adversarial else ("eps", "eps_ramp"))):
            values.pop(name, None)
        for name in {"data", "data_dir", "teacher"} & set(values):  # To resume from any folder.
            if name != "data" or values[name] not in NAMES:
                values[name] = str(Path(values[name]).expanduser().resolve())
        with replacing(out / _SETTINGS_FILE) as file:
            file.write(train_settings.as_toml(values))
    elif not resume:
        raise FileExistsError(f"{out} holds a run already; pass --resume {out}, or another --out")
    return out


def _new_folder(command: CommandSettings, recipe: Recipe) -> Path:
    stem, numbers = f"{Path(command.data).stem}-{recipe.method.split(':')[-1]}", itertools.count(1)
    while True:
        folder = Path("runs", f"{stem}-{next(numbers)}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder


def _summary(history: list[Epoch], command: CommandSettings, recipe: Recipe, out: Path) -> str:
    speed = sum(epoch.images for epoch in history) / sum(epoch.seconds for epoch in history)
    lines = [f"Trained {len(history)} epochs at {speed:,.0f} images a second"]
    best = next((epoch for epoch in reversed(history) if epoch.best), None)
    if best is not None:
        robust = "" if best.robust_accuracy is None else f", {best.robust_accuracy:.1%} under PGD"
        clean = f"{best.validation_accuracy:.1%} clean"
        lines.append(f"Best on the validation images: epoch {best.epoch}, {clean}{robust}")
    if collapsed := [epoch.epoch for epoch in history if epoch.catastrophic_overfitting]:
        lines.append(f"Catastrophic overfitting began in epoch {collapsed[0]}")
    checkpoint = out / (LAST if best is None else BEST)
    lines.append(f"The model is in {checkpoint}")
    if recipe.is_adversarial:
        model = [recipe.model, "--weights"] if ":" in recipe.model else []
        data = command.data if command.data in NAMES else "YOUR_TEST_DATA"
        words = [*model, str(checkpoint), "--data", data, "--eps", f"{recipe.eps:.6g}"]
        words += ["--size", str(command.size)] if command.size else []
        words += ["--grey"] if command.grey else []
        words += ["--data-dir", command.data_dir] if command.data_dir else []
        words += ["--norm", recipe.norm] if "norm" in recipe.settings else []
        lines.append(f"To test it: robustkernels evaluate {shlex.join(words)}")
    return "\n".join(lines)
