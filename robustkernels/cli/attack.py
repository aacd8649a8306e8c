"""`robustkernels attack`."""

import argparse
import inspect
from typing import Any

import torch

from robustkernels._utils.tables import format_table
from robustkernels.attacks import ATTACKS
from robustkernels.attacks.norms import NORMS
from robustkernels.attacks.public import Shared
from robustkernels.cli import inputs
from robustkernels.cli.outputs import check_outputs, output_path
from robustkernels.data.npz import EXAMPLES_KIND, write_npz
from robustkernels.evaluation.accuracy import run_attacks

HELP = "Run one attack on a data set, and save the adversarial examples."

_NOT_SETTINGS = (*Shared.__annotations__, "targeted")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_model_and_data(parser)
    inputs.add_threat(parser)
    add = parser.add_argument
    add("--attack", choices=list(ATTACKS), default="apgd", help="default: apgd")
    add("--eps", type=inputs.number, help="the radius, such as 8/255, for attacks that have one")
    add("--norm", type=str.lower, choices=list(NORMS), help="default: the attack's own")
    add("--steps", type=inputs.count, help="default: the attack's own")
    add("--target", type=int, metavar="CLASS", help="aim every image at this class")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="another of its keywords")
    add("--output", type=output_path, metavar="NPZ", help="save x (adversarial), y and prediction")


def run(arguments: argparse.Namespace) -> None:
    keywords = _keywords(arguments)
    check_outputs(arguments, output=EXAMPLES_KIND)
    model, data, threat = inputs.read_model_and_data(arguments)
    generator = torch.Generator().manual_seed(arguments.seed)

    def attack(model: Any, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        labels = y if arguments.target is None else torch.full_like(y, arguments.target)
        function = ATTACKS[arguments.attack]
        return function(model, x, labels, generator=generator, **threat, **keywords)

    result = run_attacks(
        model,
        data,
        [attack],
        device=inputs.read_device(arguments),
        batch_size=arguments.batch_size,
        keep_examples=bool(arguments.output),
        progress=not arguments.quiet and "attack",
        owner="attack",
    )
    clean, robust = (count / len(result.labels) for count in result.correct_counts())
    predictions = result.attacked[:, 0]
    rows = [
        ["images", f"{len(result.labels):,}"],
        ["clean accuracy", f"{clean:.2%}"],
        [f"accuracy under {arguments.attack}", f"{robust:.2%}"],
    ]
    if arguments.target is not None:
        reached = (predictions == arguments.target).double().mean()
        rows.append([f"in class {arguments.target}", f"{reached:.2%}"])
    rows += [[f"median {norm} of the fooled", f"{d:.4g}"] for norm, d in result.medians().items()]
    try:  # Saved first, as a closed pipe ends the command. Printed also if the file fails.
        if result.examples is not None:
            arrays = dict(x=result.examples[:, 0], y=result.labels, prediction=predictions)
            write_npz(arguments.output, EXAMPLES_KIND, **arrays)
    finally:
        print(format_table(rows, "<>"), flush=True)


def _keywords(arguments: argparse.Namespace) -> dict[str, Any]:
    name, parameters = arguments.attack, inspect.signature(ATTACKS[arguments.attack]).parameters
    settable = {
        key: parameter
        for key, parameter in parameters.items()
        if parameter.kind is parameter.KEYWORD_ONLY and key not in _NOT_SETTINGS
    }
    flags = {key: getattr(arguments, key) for key in ("eps", "norm", "steps")}
    keywords = {key: value for key, value in flags.items() if value is not None}
    for setting in arguments.set:
        key, has_value, text = setting.partition("=")
        if not has_value:
            raise ValueError(f"--set takes NAME=VALUE, not {setting!r}")
        keywords[key] = text
        if key in settable:
            keywords[key] = _value(key, text, str(settable[key].annotation))
    for key in keywords.keys() - settable.keys():
        raise ValueError(f"{name} has no setting {key!r}; it has {', '.join(settable)}")
    for key in settable.keys() - keywords.keys():
        if settable[key].default is inspect.Parameter.empty:
            raise ValueError(
                f"{name} needs " + (f"--{key}" if key in flags else f"--set {key}=...")
            )
    if "target" in parameters and arguments.target is None:
        raise ValueError(f"{name} needs --target")
    if arguments.target is not None and "target" not in parameters:
        if "targeted" not in parameters:
            raise ValueError(f"{name} takes no --target")
        keywords["targeted"] = True
    return keywords


def _value(key: str, text: str, annotation: str) -> Any:
    """`text` as the type that the keyword is annotated with."""
    if "str" in annotation:
        return text
    if "bool" in annotation:
        if text.lower() not in ("true", "false"):
            raise ValueError(f"--set {key}: {text!r} is neither true nor false")
        return text.lower() == "true"
    try:
        return int(text) if text.isdecimal() else inputs.number(text)
    except argparse.ArgumentTypeError as error:
        raise ValueError(f"--set {key}: {error}") from None
