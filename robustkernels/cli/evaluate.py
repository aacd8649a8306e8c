"""`robustkernels evaluate`."""

import argparse
import os
from pathlib import Path

import torch

from robustkernels.cli import inputs
from robustkernels.data import save_npz
from robustkernels.evaluation import PROTOCOLS, evaluate, plot_curve, plot_examples
from robustkernels.evaluation.plots import check_can_plot

HELP = "Measure a model's robust accuracy, and say whether the figure can be trusted."

_IMAGES_TO_PLOT_FROM = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    inputs.add_model_and_data(parser)
    add = parser.add_argument
    add(
        "--eps",
        type=inputs.number,
        nargs="+",
        required=True,
        help="such as 8/255; several give a curve",
    )
    add("--norm", choices=["linf", "l2"], default="linf", help="default: linf")
    add("--protocol", choices=list(PROTOCOLS), default="schedule", help="default: our own schedule")
    add(
        "--resume", type=Path, metavar="DIR", help="keep finished batches here, and skip those kept"
    )
    add("--output", type=Path, metavar="JSON", help="save the report")
    add("--examples", type=Path, metavar="NPZ", help="save the adversarial examples")
    add("--plot-curve", type=Path, metavar="IMAGE", help="draw accuracy against eps")
    add("--plot-examples", type=Path, metavar="IMAGE", help="draw some adversarial examples")


def run(arguments: argparse.Namespace) -> None:
    plots = arguments.plot_curve, arguments.plot_examples
    inputs.check_outputs(arguments.output, arguments.examples, *plots)
    for path in filter(None, plots):
        check_can_plot(path)
    model, data = inputs.read_model_and_data(arguments)
    shown = _IMAGES_TO_PLOT_FROM if arguments.plot_examples else 0
    report = evaluate(
        model,
        data,
        eps=arguments.eps,
        norm=arguments.norm,
        bounds=arguments.bounds,
        protocol=arguments.protocol,
        seed=arguments.seed,
        batch_size=arguments.batch_size,
        keep_examples=True if arguments.examples else shown,
        resume=arguments.resume,
        device=inputs.read_device(arguments),
        progress=not arguments.quiet,
    )
    if report.settings["ranks"] > 1 and os.environ["RANK"] != "0":
        return
    print(report, flush=True)
    if arguments.output:
        report.save(arguments.output)
    if arguments.examples and report.adversarial is not None:
        save_npz(arguments.examples, report.adversarial, torch.tensor(report.samples.label))
    if arguments.plot_curve:
        plot_curve(report, arguments.plot_curve)
    if arguments.plot_examples:
        plot_examples(report, arguments.plot_examples)
