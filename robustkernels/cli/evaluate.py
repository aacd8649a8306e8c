"""`robustkernels evaluate`."""

import argparse
import os
from pathlib import Path

import torch

from robustkernels.attacks import EngineOptions
from robustkernels.attacks.norms import NORMS
from robustkernels.cli import inputs
from robustkernels.cli.outputs import check_outputs, output_path
from robustkernels.data.npz import EXAMPLES_KIND, write_npz
from robustkernels.evaluation import PROTOCOLS, evaluate, plot_curve, plot_examples
from robustkernels.evaluation.plots import FIGURE_KIND, check_can_plot
from robustkernels.evaluation.report import REPORT_KIND
from robustkernels.evaluation.stages import NAMES, read_attacks

HELP = "Measure a model's robust accuracy, and say whether the figure can be trusted."

_IMAGES_TO_PLOT_FROM = 256


def _radius(text: str) -> float | str:
    return text if text == "minimal" else inputs.number(text)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_model_and_data(parser)
    inputs.add_threat(parser)
    add = parser.add_argument
    add(
        "--eps",
        type=_radius,
        nargs="+",
        required=True,
        help="such as 8/255; several give a curve, and minimal the whole curve",
    )
    add("--norm", type=str.lower, choices=list(NORMS), default="linf", help="default: linf")
    add(
        "--attacks",
        nargs="+",
        metavar="ATTACK",
        help=f"in order: {', '.join(NAMES)}, or module:function",
    )
    add(
        "--target",
        type=int,
        metavar="CLASS",
        help="attacks succeed only by reaching this class",
    )
    add(
        "--surrogate",
        metavar="MODEL",
        help="a checkpoint or module:function to take gradients from",
    )
    add("--precision", choices=["bfloat16", "float16"], help="of the search; default: the model's")
    add("--protocol", choices=list(PROTOCOLS), default="schedule", help="default: our own schedule")
    add(
        "--resume", type=Path, metavar="DIR", help="keep finished batches here, and skip those kept"
    )
    add("--output", type=output_path, metavar="JSON", help="save the report")
    add("--examples", type=output_path, metavar="NPZ", help="save the adversarial examples")
    add("--plot-curve", type=output_path, metavar="IMAGE", help="draw accuracy against eps")
    add("--plot-examples", type=output_path, metavar="IMAGE", help="draw some adversarial examples")


def run(arguments: argparse.Namespace) -> None:
    figures = dict(plot_curve=FIGURE_KIND, plot_examples=FIGURE_KIND)
    check_outputs(arguments, output=REPORT_KIND, examples=EXAMPLES_KIND, **figures)
    for path in filter(None, (arguments.plot_curve, arguments.plot_examples)):
        check_can_plot(path)
    attacks = read_attacks(
        arguments.attacks and [inputs.load_object(a) if ":" in a else a for a in arguments.attacks]
    )
    model, data, threat = inputs.read_model_and_data(arguments)
    surrogate = None
    if arguments.surrogate:
        other = argparse.Namespace(model=arguments.surrogate, weights=None)
        surrogate = inputs.read_model(other).to(inputs.read_device(arguments))
    shown = _IMAGES_TO_PLOT_FROM if arguments.plot_examples else 0
    report = evaluate(
        model,
        data,
        eps="minimal" if arguments.eps == ["minimal"] else arguments.eps,
        target=arguments.target,
        surrogate=surrogate,
        norm=arguments.norm,
        **threat,
        attacks=attacks,
        protocol=arguments.protocol,
        options=EngineOptions(
            precision=arguments.precision and getattr(torch, arguments.precision)
        ),
        seed=arguments.seed,
        batch_size=arguments.batch_size,
        keep_examples=True if arguments.examples else shown,
        resume=arguments.resume,
        device=inputs.read_device(arguments),
        progress=not arguments.quiet,
    )
    if report.settings["ranks"] > 1 and os.environ["RANK"] != "0":
        return
    try:  # Saved first, as a closed pipe ends the command. Printed also if a file fails.
        if arguments.output:
            report.save(arguments.output)
        if arguments.examples:
            x, y = report.adversarial, report.samples.label
            write_npz(arguments.examples, EXAMPLES_KIND, x=x, y=y)
        if arguments.plot_curve:
            plot_curve(report, arguments.plot_curve)
        if arguments.plot_examples:
            plot_examples(report, arguments.plot_examples)
    finally:
        print(report, flush=True)
