"""A table of accuracies: the paper's, ours under its protocol, and ours under `rk.evaluate`."""

import statistics
import textwrap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from robustkernels._utils.tables import format_table
from robustkernels.reproduction.lab import Lab, Trial
from robustkernels.reproduction.protocols import Probe

CLEAN = "clean"
# By model, then by attack: a percentage for each strength.
Published = Mapping[str, Mapping[str, Sequence[float]]]
Trials = Mapping[str, list[Trial]]

_LEGEND = (
    "Accuracy in %: the paper's / ours under its protocol / ours under rk.evaluate (Linf) at that "
    "eps. Several seeds give a mean and its standard deviation."
)


@dataclass(frozen=True)
class Table:
    probes: Callable[[Lab], list[Probe]]
    published: Mapping[str, Published]  # By data set.

    def measure(self, lab: Lab, trials: Trials, stem: str) -> dict[str, Any]:
        probes = self.probes(lab)
        radii = sorted({eps for p in probes if p.parameter == "eps" for eps in p.strengths})
        rows = [dict(attack=CLEAN, images=len(lab.data.test))]
        for probe in probes:
            about = dict(
                attack=probe.name, images=len(lab.test_for(probe)), settings=probe.settings
            )
            rows += [about | {probe.parameter: s} for s in probe.strengths]
        columns, logdets, warnings = {}, {}, []
        for name, seeds in trials.items():
            paper = self.published.get(lab.name, {}).get(name, {})
            cells = [_cell(paper, CLEAN, 0, [trial.clean_accuracy() for trial in seeds])]
            reports = [trial.evaluation(radii) for trial in seeds] if radii else []
            for probe in probes:
                found = [trial.accuracies_under(probe) for trial in seeds]
                for n, strength in enumerate(probe.strengths):
                    cells.append(_cell(paper, probe.name, n, [each[n] for each in found]))
                    if probe.parameter == "eps":
                        at = radii.index(strength)
                        cells[-1]["evaluate"] = [_percent(r["accuracies"][at]) for r in reports]
            columns[name] = cells
            if seeds[0].logdet() is not None:
                logdets[name] = [trial.logdet() for trial in seeds]
            for seed, report in enumerate(reports):
                warnings += [f"{name}, seed {seed}: {text}" for text in report["warnings"]]
        evaluated = len(lab.test(lab.budget.test_images))
        return dict(
            rows=rows, columns=columns, evaluated=evaluated, logdet=logdets, warnings=warnings
        )

    def describe(self, result: dict[str, Any]) -> str:
        columns = result["columns"]
        lines = [["attack", "images", *columns]]
        for n, row in enumerate(result["rows"]):
            cells = [_show_cell(column[n]) for column in columns.values()]
            lines.append([_show_attack(row), f"{row['images']:,}", *cells])
        if logdets := result["logdet"]:
            cells = [_show(logdets.get(name)) for name in columns]
            lines.append(["log-det of the exits", f"{result['evaluated']:,}", *cells])
        notes = [f"{_LEGEND} rk.evaluate ran on {result['evaluated']:,} images."]
        notes += [f"Warning: {text}" for text in result["warnings"]]
        table = format_table(lines, "<" + ">" * (len(columns) + 1))
        return "\n\n".join([table, *(textwrap.fill(note, 100) for note in notes)])


def _cell(
    paper: Mapping[str, Sequence[float]], attack: str, n: int, ours: list[float]
) -> dict[str, Any]:
    return dict(paper=paper[attack][n] if attack in paper else None, ours=list(map(_percent, ours)))


def _percent(fraction: float) -> float:
    return round(100 * fraction, 4)


def _show_attack(row: dict[str, Any]) -> str:
    for parameter in ("eps", "gamma", "c"):
        if parameter in row:
            value, levels = row[parameter], row[parameter] * 255
            is_levels = parameter == "eps" and value < 0.1 and abs(levels - round(levels)) < 1e-9
            shown = f"{levels:.0f}/255" if is_levels else f"{value:g}"
            return f"{row['attack']}, {parameter} {shown}"
    return row["attack"]


def _show_cell(cell: dict[str, Any]) -> str:
    paper = None if cell["paper"] is None else [cell["paper"]]
    return " / ".join(map(_show, [paper, cell["ours"], cell.get("evaluate")]))


def _show(values: Sequence[float] | None) -> str:
    if not values:
        return f"{'-':>4}"
    spread = f" ±{statistics.stdev(values):.1f}" if len(values) > 1 else ""
    return f"{statistics.mean(values):4.1f}{spread}"
