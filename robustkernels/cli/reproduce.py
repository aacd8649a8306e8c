"""`robustkernels reproduce`."""

import argparse
from dataclasses import replace
from pathlib import Path

from robustkernels._utils.tables import format_table
from robustkernels.cli import inputs
from robustkernels.data import load_named
from robustkernels.evaluation.plots import new_figure
from robustkernels.reproduction import BUDGETS, EXPERIMENTS, Budget, Lab
from robustkernels.reproduction.catalogue import Experiment
from robustkernels.reproduction.figures import Picture

HELP = "Run the tables and figures of the two papers. The same command goes on where it stopped."

_SIZES = {
    "epochs": "of every model",
    "train_images": "with those held out for validation",
    "validation_images": "held out to choose the best epoch",
    "test_images": "for the attacks in a ball, and rk.evaluate",
    "search_images": "for JSMA, C&W, EAD and DeepFool",
    "seeds": "how many times each model is trained",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="an experiment, fd, ib or all; none lists them")
    add("--budget", choices=list(BUDGETS), default="small", help="default: small, for a laptop")
    sets = sorted({name for experiment in EXPERIMENTS.values() for name in experiment.data})
    add("--data", nargs="+", choices=sets, default=sets, help="only on these sets")
    add("--models", nargs="+", default=[], metavar="MODEL", help="only these columns")
    add("--data-dir", type=Path, metavar="DIR", help="the folder that holds the data sets")
    add("--download", action="store_true", help="fetch the sets that are not in --data-dir")
    add("--out", type=Path, metavar="DIR", help="default: runs/papers-BUDGET")
    for name, text in _SIZES.items():
        add(f"--{name.replace('_', '-')}", type=inputs.count, metavar="N", help=text)
    add("--quiet", action="store_true", help="show no progress bar")
    inputs.add_device(parser)


def run(arguments: argparse.Namespace) -> None:
    if not arguments.names:
        rows = [
            [e.name, e.title, ", ".join(e.data), ", ".join(c.name for c in e.contenders)]
            for e in EXPERIMENTS.values()
        ]
        print(format_table([["NAME", "shows", "data", "models"], *rows], "<<<<"))
        return
    jobs, device, progress = _jobs(arguments), inputs.read_device(arguments), not arguments.quiet
    if arguments.data_dir is None:
        raise ValueError("reproduce needs --data-dir, the folder that holds the data sets")
    # Whatever can fail does so now, and not after hours.
    if any(isinstance(experiment.product, Picture) for experiment, _ in jobs):
        new_figure()
    data = {
        name: load_named(name, arguments.data_dir, download=arguments.download, progress=progress)
        for name in dict.fromkeys(name for _, name in jobs)
    }
    out = (arguments.out or Path("runs", f"papers-{arguments.budget}")).expanduser()
    for experiment, name in jobs:
        lab = Lab(name, data[name], _budget(arguments, experiment, name), out, device, progress)
        print(experiment.run(lab, arguments.models), end="\n\n", flush=True)
    print(f"The results are in {out}")


def _jobs(arguments: argparse.Namespace) -> list[tuple[Experiment, str]]:
    chosen: dict[str, Experiment] = {}
    for name in arguments.names:
        found = {e.name: e for e in EXPERIMENTS.values() if name in (e.name, e.paper, "all")}
        if not found:
            names = ", ".join([*EXPERIMENTS, "fd", "ib", "all"])
            raise ValueError(f"no experiment is named {name!r}; choose from {names}")
        chosen |= found
    known = dict.fromkeys(c.name for experiment in chosen.values() for c in experiment.contenders)
    if unknown := [name for name in arguments.models if name not in known]:
        raise ValueError(f"no model is named {unknown[0]!r} there; choose from {', '.join(known)}")
    jobs = [
        (experiment, name)
        for experiment in chosen.values()
        if any(c.name in (arguments.models or known) for c in experiment.contenders)
        for name in experiment.data
        if name in arguments.data
    ]
    if not jobs:
        raise ValueError(f"none of those experiments runs on {', '.join(arguments.data)}")
    return jobs


def _budget(arguments: argparse.Namespace, experiment: Experiment, data: str) -> Budget:
    given = {name: value for name in _SIZES if (value := getattr(arguments, name))}
    if "epochs" in given:
        given["costly_epochs"] = None
    return replace(BUDGETS[arguments.budget](experiment.paper, data), **given)
