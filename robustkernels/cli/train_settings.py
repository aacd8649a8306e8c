"""The settings of `robustkernels train`: each is a flag, and a key of a TOML file."""

import argparse
import difflib
import json
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from robustkernels._utils.files import replacing
from robustkernels.cli import inputs
from robustkernels.cli.inputs import count, number
from robustkernels.data import NAMES
from robustkernels.models import named as models
from robustkernels.training import RECIPES
from robustkernels.training.recipes.recipe import ATTACKS, LOSSES, METHODS
from robustkernels.training.schedules import OPTIMIZERS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

Settings = dict[str, Any]


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number")
    return int(text)


def _name_or_number(text: str) -> str | float:
    return text if text.isalpha() else number(text)


@dataclass(frozen=True)
class _Setting:
    read: Callable[[str], Any]
    help: str
    choices: Collection[str] | None = None
    is_list: bool = False


def _choice(choices: Collection[str], help: str) -> _Setting:
    return _Setting(str, help, list(choices))


_GROUPS = {
    "data": {
        "data": _Setting(str, f"{', '.join(NAMES)}, an image folder, or an .npz of x and y"),
        "data_dir": _Setting(str, "the folder that holds a named data set"),
        "download": _Setting(bool, "fetch a named data set that is not in --data-dir"),
        "grey": _Setting(bool, "read an image folder as one channel, not RGB"),
        "size": _Setting(count, "resize the central square of an image folder's images to this"),
        "limit": _Setting(count, "use only this many of the training images, drawn at random"),
        "validation": _Setting(_whole, "images to hold out; default: a tenth, at most 1,000"),
        "shift": _Setting(_whole, "move each image by up to this many pixels"),
        "flip": _Setting(bool, "mirror half of the images"),
    },
    "model": {
        "model": _Setting(str, f"{', '.join(models.NAMES)}, another size, or module:function"),
        "variant": _choice(models.VARIANTS, "the backbone alone, or with exits"),
        "members": _Setting(count, "train an ensemble of this many networks"),
    },
    "method": {
        "recipe": _choice(RECIPES, "sets what is not given; default: PGD-AT, to suit the data"),
        "method": _choice(METHODS, "replaces the recipe's method"),
        "attack": _choice(ATTACKS, "replaces the method's attack, or gives it one"),
        "eps": _Setting(number, "the attack's radius, such as 8/255"),
        "least_eps": _Setting(number, "each image draws its radius from this to --eps"),
        "eps_ramp": _Setting(number, "the share of the run over which the radius grows from 0"),
        "norm": _choice(["linf", "l2"], "of the attack"),
        "steps": _Setting(count, "of the attack"),
        "step_size": _Setting(number, "of the attack"),
        "clean_weight": _Setting(number, "of the clean batch's loss beside the adversarial one's"),
        "loss": _choice(LOSSES, "replaces the method's classification loss"),
        "smoothing": _Setting(number, "the share of the label's weight that other classes get"),
        "weights": _Setting(number, "of the exits, from shallow to deep", is_list=True),
        "gamma": _Setting(number, "the weight of the diversity loss's entropy"),
        "mu": _Setting(number, "the weight of the diversity loss's log-determinant"),
        "beta": _Setting(number, "the weight of the KL term of trades or ib"),
        "temperature": _Setting(number, "of ib's softmax over features"),
        "teacher": _Setting(str, "a checkpoint for ib; without it, a teacher is trained first"),
        "teacher_epochs": _Setting(count, "default: as many as --epochs"),
        "from_teacher": _Setting(bool, "start the student from the teacher's weights (default)"),
        "awp": _Setting(number, "the size of the adversarial weight perturbation, such as 0.005"),
        "ema": _Setting(number, "the decay of the weight average, such as 0.999"),
    },
    "schedule": {
        "epochs": _Setting(count, "passes over the data"),
        "batch_size": _Setting(count, "over all ranks"),
        "optimizer": _choice(OPTIMIZERS, "sgd has a momentum of 0.9"),
        "lr": _Setting(number, "the highest learning rate"),
        "weight_decay": _Setting(number, "on all weights"),
        "schedule": _Setting(
            _name_or_number,
            "cosine, triangular, constant, or the shares of the run at which lr falls tenfold",
            is_list=True,
        ),
        "stop_on_overfitting": _Setting(
            bool, "stop, and not only warn, at catastrophic overfitting"
        ),
    },
    "run": {
        "out": _Setting(str, "the run's folder; default: a new one in runs/"),
        "seed": _Setting(inputs.seed, "default: 0"),
        "device": _choice(["cpu", "cuda"], "default: cpu"),
        "precision": _choice(
            ["auto", "float32", "bfloat16", "float16"], "auto: bfloat16 on a GPU that has it"
        ),
        "channels_last": _Setting(bool, "use that layout where it pays (default)"),
        "compile": _Setting(bool, "run the updates under torch.compile"),
        "replay": _Setting(bool, "replay passes as CUDA graphs; it has not yet run on a GPU"),
        "workers": _Setting(_whole, "processes that decode an image folder; default: 0"),
        "checkpoint_seconds": _Setting(number, "how often to save within an epoch; default: 60"),
    },
}
_SETTINGS = {key: setting for group in _GROUPS.values() for key, setting in group.items()}


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False  # --step would pass for --steps or --step-size.
    for title, settings in _GROUPS.items():
        group = parser.add_argument_group(title)
        for key, setting in settings.items():
            how: Settings = dict(type=setting.read, choices=setting.choices)
            if setting.read is bool:
                how = dict(action=argparse.BooleanOptionalAction)
            elif setting.is_list:
                how["nargs"] = "+"
            group.add_argument(f"--{key.replace('_', '-')}", help=setting.help, **how)


def from_flags(arguments: argparse.Namespace) -> Settings:
    return _tidied({key: value for key in _SETTINGS if (value := vars(arguments)[key]) is not None})


def from_file(path: Path) -> Settings:
    try:
        table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise ValueError(
            f'{path} is not TOML: {error}. Put text and fractions in quotes, as in eps = "8/255"'
        ) from error
    settings = {}
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in _SETTINGS:
            nearest = difflib.get_close_matches(key, _SETTINGS, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "see robustkernels train --help"
            raise ValueError(f"{path}: there is no setting {written!r}; {hint}")
        try:
            settings[key] = _converted(_SETTINGS[key], value)
        except argparse.ArgumentTypeError as error:
            raise ValueError(f"{path}: {written}: {error}") from None
    return _tidied(settings)


def to_file(path: Path, settings: Settings) -> None:
    # JSON spells these values as TOML does.
    lines = (
        f"{key} = {json.dumps(value, ensure_ascii=False)}\n" for key, value in settings.items()
    )
    with replacing(path) as file:
        file.write("".join(lines).encode())


def _converted(setting: _Setting, value: object) -> Any:
    if setting.read is bool:
        if not isinstance(value, bool):
            raise argparse.ArgumentTypeError(f"{value!r} is not true or false")
        return value
    if setting.is_list:
        return [setting.read(str(item)) for item in (value if isinstance(value, list) else [value])]
    if setting.read is str and not isinstance(value, str):
        raise argparse.ArgumentTypeError(f"{value!r} is not text")
    if setting.choices and value not in setting.choices:
        raise argparse.ArgumentTypeError(f"{value!r} is not one of {', '.join(setting.choices)}")
    return setting.read(str(value))


def _tidied(settings: Settings) -> Settings:
    """A schedule is one name, or a list of numbers."""
    names = [item for item in settings.get("schedule", ()) if isinstance(item, str)]
    if names and len(settings["schedule"]) > 1:
        raise ValueError(f"schedule is one name or a list of numbers, not {settings['schedule']}")
    return settings | {"schedule": names[0]} if names else settings
