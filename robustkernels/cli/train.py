"""`robustkernels train`."""

import argparse
import os
import shlex
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustkernels._utils.checks import check_counts
from robustkernels._utils.distributed import joined_ranks
from robustkernels._utils.identity import check_same
from robustkernels._utils.seeds import seeded
from robustkernels._utils.settings import keywords_of
from robustkernels.cli import inputs, train_settings
from robustkernels.cli.train_folder import opened_folder, saved_settings
from robustkernels.cli.train_settings import CommandSettings, Values
from robustkernels.data import NAMES, DataSource, ImageSet
from robustkernels.models import load_checkpoint, load_weights
from robustkernels.training import Diversity, Epoch, Recipe, UselessModel, fit_recipe, named_recipe
from robustkernels.training.loop.folder import BEST, LAST

HELP = "Train a classifier, by default with PGD-AT. Flags override the file, and both the recipe."

_START_SECONDS = 600  # Every rank runs the command, but machines may be slow to start it.
_SMALL_BATCH = 1 << 23  # Values. A batch of more has its need of memory checked.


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
    files += filter(None, [found.resume and saved_settings(Path(found.resume).expanduser())])
    named = (train_settings.read_toml(file).get("method") for file in files if file.is_file())
    return found.method or next(filter(None, named), None)


def run(arguments: argparse.Namespace) -> None:
    resume = bool(arguments.resume)
    with ExitStack() as stack:
        with joined_ranks(True, "train", may_go_alone=False, seconds=_START_SECONDS) as ranks:
            values = ranks.on_first(lambda: _read_settings(arguments))
            with ranks.failing_together():
                command, recipe = _split(values)
                view = argparse.Namespace(**vars(arguments) | asdict(command))
            if command.download and ranks.count > 1:  # One download, not one for each rank.
                ranks.on_first(lambda: _read_data(view)[1])
            with ranks.failing_together():
                device, (data, classes) = inputs.read_device(view), _read_data(view)
                image = next(data.batches(1))[0][0]
                attacking = Recipe(settings=recipe.given(), **_read_threat(command, image.shape))
                model = _make_model(recipe, image, classes, data.length or 1, device).to(device)
                teacher = _read_teacher(command.teacher, recipe) if command.teacher else None
            folder = opened_folder(command, recipe, resume)
            out = ranks.on_first(lambda: stack.enter_context(folder))
        if ranks.rank == 0:
            print(f"Training {recipe.model} with {recipe.method} in {out}", flush=True)
        options: Values = dict(resume=resume, progress=not arguments.quiet)
        doubts = stack.enter_context(_doubts())
        history = fit_recipe(model, data, attacking, teacher=teacher, out=out, **options)
    if ranks.rank == 0:
        print(*doubts, _summary(history, command, recipe, out), sep="\n")


@contextmanager
def _doubts() -> Iterator[list[str]]:
    """That a model is useless is a result, so it goes into the summary."""
    found: list[str] = []

    def show(message: Any, category: Any, *more: Any, **named: Any) -> None:
        if category is UselessModel:
            found.append(f"Warning: {str(message).removeprefix('fit: ')}")
        else:
            show_others(message, category, *more, **named)

    with warnings.catch_warnings():
        show_others, warnings.showwarning = warnings.showwarning, show
        warnings.simplefilter("always", UselessModel)
        yield found


def _read_settings(arguments: argparse.Namespace) -> Values:
    folder = arguments.resume and arguments.resume.expanduser()
    path = folder and saved_settings(folder)
    saved = train_settings.from_file(path) if path else {}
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
    classes = len(data.class_names or ())
    classes = max(classes, int(data.labels.max()) + 1) if isinstance(data, ImageSet) else classes
    if arguments.limit is None or arguments.limit >= len(data):
        return DataSource(data), classes
    # At random, as files are often sorted by class.
    return DataSource(data).split(arguments.limit)[1], classes


def _read_threat(command: CommandSettings, shape: Sequence[int]) -> Values:
    """Those of bounds, scale and mask that were given."""
    if command.bounds is not None and len(command.bounds) != 2:
        raise ValueError(f"bounds are LOW and HIGH, not {' '.join(command.bounds)}")
    parsed: Values = dict(levels=None)
    for name, read in dict(bounds=inputs.bound, scale=inputs.values, mask=inputs.values).items():
        try:
            parsed[name] = [read(text) for text in getattr(command, name) or ()]
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{name}: {error}") from None
    threat = inputs.read_threat(argparse.Namespace(**parsed), shape)
    return {name: value for name, value in threat.items() if parsed[name]}


def _make_model(
    recipe: Recipe, image: torch.Tensor, classes: int, images: int, device: torch.device
) -> nn.Module:
    if not 0 <= recipe.seed < 2**64:
        raise ValueError(f"--seed must be from 0 to 2**64 - 1, got {recipe.seed}")
    with seeded(recipe.seed, torch.device("cpu")):
        own = inputs.own_model(recipe.model)
        model = recipe.make_model(image.shape, classes).to(image.dtype) if own is None else own
    batch = image.to("meta").expand(max(1, min(recipe.batch_size, images)), *image.shape)
    if device.type == "cpu" and batch.numel() > _SMALL_BATCH:
        _check_memory(model, batch)
    if own is None:
        return model
    if recipe.variant or recipe.members:
        raise ValueError(f"variant and members are for our models; build them in {recipe.model}")
    if isinstance(recipe.make_method(model).loss, Diversity) and not hasattr(model, "branches"):
        raise ValueError(f"the diversity loss needs branches(x), which {recipe.model} lacks")
    inputs.check_fits(model.eval(), image, "the data")
    return model


def _check_memory(model: nn.Module, batch: torch.Tensor) -> None:
    """Counts what the backward pass would keep, on tensors that have shapes and no values."""
    kept = {id(batch): batch}
    shapes = {name: tensor.to("meta") for name, tensor in model.state_dict().items()}
    hooks = torch.autograd.graph.saved_tensors_hooks(
        lambda t: kept.setdefault(id(t), t), lambda t: t
    )
    with suppress(Exception), hooks:  # A model that needs values is counted up to there.
        torch.func.functional_call(model, shapes, batch.clone().requires_grad_())
    needed = sum(tensor.nbytes for tensor in kept.values())
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    if needed > memory:
        raise ValueError(
            f"a batch of shape {list(batch.shape)} needs {needed / 2**30:,.0f} GiB, and this "
            f"machine has {memory / 2**30:,.0f}; lower --size or --batch-size"
        )


def _read_teacher(path: str, recipe: Recipe) -> nn.Module:
    model = inputs.own_model(recipe.model)
    return load_checkpoint(path).model if model is None else load_weights(model, path)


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
        words += ["--data-dir", command.data_dir] if command.data_dir else []
        given = recipe.settings | asdict(command)
        for name in ("layout", "norm", "bounds", "scale", "mask", "levels"):
            values = given[name] if isinstance(given.get(name), list) else [given.get(name)]
            words += [f"--{name}", *map(str, values)] if given.get(name) else []
        lines.append(f"To test it: robustkernels evaluate {shlex.join(words)}")
    return "\n".join(lines)
