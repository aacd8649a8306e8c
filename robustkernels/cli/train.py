"""`robustkernels train`."""

import argparse
import itertools
import shlex
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.utils.data import Dataset, Subset

from robustkernels._utils.distributed import joined_ranks
from robustkernels._utils.seeds import seeded
from robustkernels.cli import inputs, train_settings
from robustkernels.cli.train_settings import Settings
from robustkernels.data import NAMES, ImageSet
from robustkernels.models import load_checkpoint, load_weights
from robustkernels.training import Diversity, Epoch, Recipe, fit_recipe, named_recipe
from robustkernels.training.loop.folder import BEST, LAST
from robustkernels.training.recipes.train import holds_run

HELP = "Train a classifier, by default with PGD-AT. Flags override the file, and both the recipe."

_SETTINGS_FILE = "settings.toml"
_DEFAULTS: Settings = dict(recipe="default", seed=0, device="cpu", precision="auto")
_FOR_FIT = (
    *("validation", "stop_on_overfitting", "seed", "channels_last"),
    *("compile", "replay", "workers", "checkpoint_seconds"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "file", nargs="?", type=Path, metavar="TOML", help="settings, with the flags' names as keys"
    )
    add("--resume", type=Path, metavar="DIR", help="go on with the run in DIR, or start it there")
    add("--quiet", action="store_true", help="show no progress bar")
    train_settings.add_flags(parser)


def run(arguments: argparse.Namespace) -> None:
    with joined_ranks(True) as ranks:
        settings, recipe = ranks.on_first(lambda: _read_settings(arguments))
        view = argparse.Namespace(**vars(arguments) | settings, split=None)
        if view.download and ranks.count > 1:  # One download, not one for each rank.
            ranks.on_first(lambda: _read_data(view)[1])
        device, (data, classes) = inputs.read_device(view), _read_data(view)
        model = _make_model(recipe, data[0][0], classes, settings["seed"]).to(device)
        teacher = _read_teacher(view.teacher, recipe) if view.teacher else None
        out = ranks.on_first(lambda: _open_folder(settings, recipe, bool(arguments.resume)))
    if ranks.rank == 0:
        print(f"Training {recipe.model} with {recipe.method} in {out}", flush=True)
    history = fit_recipe(
        model,
        data,
        recipe,
        teacher=teacher,
        out=out,
        resume=bool(arguments.resume),
        progress=not arguments.quiet,
        precision=getattr(torch, view.precision, view.precision),
        **{key: settings[key] for key in _FOR_FIT if key in settings},
    )
    if ranks.rank == 0:
        print(_summary(history, settings, recipe, out))


def _read_settings(arguments: argparse.Namespace) -> tuple[Settings, Recipe]:
    given = train_settings.from_file(arguments.file) if arguments.file else {}
    given |= train_settings.from_flags(arguments)
    saved: Settings = {}
    if arguments.resume:
        if arguments.out and Path(arguments.out) != arguments.resume:
            raise ValueError("--resume names the run's folder, so leave --out out")
        given["out"] = str(folder := arguments.resume.expanduser())
        if holds_run(folder) and (folder / _SETTINGS_FILE).exists():
            saved = train_settings.from_file(folder / _SETTINGS_FILE)
    settings = _DEFAULTS | saved | given
    if "data" not in settings:
        found = f"{arguments.resume} holds no run, and " if arguments.resume else ""
        raise ValueError(f"{found}a new run needs --data")
    recipe = _recipe(settings)
    if saved:
        before = asdict(_recipe(saved)) | {"recipe": saved["recipe"]}
        for name, wanted in (asdict(recipe) | {"recipe": settings["recipe"]}).items():
            if wanted != before[name]:
                raise ValueError(f"the run in {folder} has {name} = {before[name]}, not {wanted}")
    return settings, recipe


def _recipe(settings: Settings) -> Recipe:
    changes = {f.name: settings[f.name] for f in fields(Recipe) if f.name in settings}
    return named_recipe(settings["recipe"], settings["data"], **changes)


def _read_data(arguments: argparse.Namespace) -> tuple[Dataset[Any], int]:
    arguments.split = "train" if arguments.data in NAMES else None
    data = inputs.read_data(arguments)
    if not len(data):
        raise ValueError(f"{arguments.data} holds no images")
    classes = int(data.labels.max()) + 1 if isinstance(data, ImageSet) else len(data.classes)
    if arguments.limit is None or arguments.limit >= len(data):
        return data, classes
    # At random, as files are often sorted by class.
    rows = torch.randperm(len(data), generator=torch.Generator().manual_seed(0))[: arguments.limit]
    few = ImageSet(*data[rows]) if isinstance(data, ImageSet) else Subset(data, rows.tolist())
    return few, classes


def _make_model(recipe: Recipe, image: torch.Tensor, classes: int, seed: int) -> nn.Module:
    with seeded(seed, torch.device("cpu")):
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


def _open_folder(settings: Settings, recipe: Recipe, resume: bool) -> Path:
    out = Path(settings["out"]).expanduser() if "out" in settings else _new_folder(settings, recipe)
    if not holds_run(out):
        # The whole recipe, so that the file still gives this run if a named recipe changes.
        whole = {name: value for name, value in asdict(recipe).items() if value is not None}
        if not recipe.is_adversarial:
            del whole["eps"], whole["eps_ramp"]
        kept = {key: value for key, value in settings.items() if key != "out"}
        for key in {"data", "data_dir", "teacher"} & set(kept):  # To resume from any folder.
            if key != "data" or kept[key] not in NAMES:
                kept[key] = str(Path(kept[key]).expanduser().resolve())
        train_settings.to_file(out / _SETTINGS_FILE, kept | whole)
    elif not resume:
        raise FileExistsError(f"{out} holds a run already; pass --resume {out}, or another --out")
    return out


def _new_folder(settings: Settings, recipe: Recipe) -> Path:
    stem, numbers = f"{Path(settings['data']).stem}-{recipe.method}", itertools.count(1)
    while True:
        folder = Path("runs", f"{stem}-{next(numbers)}")
        try:
            folder.mkdir(parents=True)
        except FileExistsError:
            continue
        return folder


def _summary(history: list[Epoch], settings: Settings, recipe: Recipe, out: Path) -> str:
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
        data = settings["data"] if settings["data"] in NAMES else "YOUR_TEST_DATA"
        words = [*model, str(checkpoint), "--data", data, "--eps", f"{recipe.eps:.6g}"]
        words += ["--size", str(settings["size"])] if settings.get("size") else []
        words += ["--grey"] if settings.get("grey") else []
        words += ["--data-dir", settings["data_dir"]] if "data_dir" in settings else []
        words += ["--norm", recipe.norm] if recipe.norm else []
        lines.append(f"To test it: robustkernels evaluate {shlex.join(words)}")
    return "\n".join(lines)
