"""A report as text."""

import textwrap
from typing import TYPE_CHECKING

from robustkernels._utils.tables import format_table

if TYPE_CHECKING:
    from robustkernels.evaluation.report import Report

_MOST_CLASSES = 20
_POINTS_OF_A_CURVE = 4
_UNBALANCED = 1.5  # The largest class over the smallest.


def as_text(report: "Report") -> str:
    settings = report.settings
    title = (
        f"Protocol: {report.protocol}. {len(report.samples):,} images, {settings['norm']} norm, "
        f"seed {settings['seed']}, {report.seconds:.1f} s"
    )
    limits = [name for name in ("mask", "scale", "surrogate") if settings.get(name) is not None]
    limits += [f"{settings['levels']} levels"] if settings.get("levels") else []
    title += f". With {', '.join(limits)}" if limits else ""
    warnings = [textwrap.fill(f"Warning: {text}", 100) for text in report.warnings]
    versions = ", ".join(f"{name} {version}" for name, version in report.versions.items())
    tables = _stage_table(report), _class_table(report), _summary(report)
    return "\n\n".join([f"{title}\n{versions}", *tables, *warnings])


def _summary(report: "Report") -> str:
    curve, notes = list(report.curve.items()), []
    if report.is_minimal:
        places = {
            len(curve) * n // (_POINTS_OF_A_CURVE + 1) for n in range(1, _POINTS_OF_A_CURVE + 1)
        }
        curve, distance = [curve[place] for place in sorted(places)], report.median_distance
        notes.append(
            "Median smallest perturbation: " + ("none" if distance is None else f"{distance:.4g}")
        )
    named = [
        ("clean", report.clean_accuracy),
        *((f"robust at eps {eps:.4g}", a) for eps, a in curve),
    ]
    rows = [[name, f"{a:.2%}", "{:.1%} to {:.1%}".format(*report.interval(a))] for name, a in named]
    sizes = [row["images"] for row in report.per_class.values()]
    if max(sizes) >= _UNBALANCED * min(sizes) and not report.is_minimal:
        rows.append(["balanced clean", f"{report.balanced_clean_accuracy:.2%}", ""])
        rows.append(
            [f"balanced at eps {report.eps:.4g}", f"{report.balanced_robust_accuracy:.2%}", ""]
        )
    if (rate := report.target_success_rate) is not None:
        notes.append(f"Targeted: {rate:.2%} of the images of other classes reached their target.")
    return "\n".join([format_table([["", "accuracy", "95% interval"], *rows], "<>>"), *notes])


def _stage_table(report: "Report") -> str:
    rows = [
        [
            "own" if stage.eps is None else f"{stage.eps:.4g}",
            stage.name,
            f"{stage.fooled:,}",
            f"{stage.accuracy:.2%}",
            f"{stage.seconds:.2f}",
            f"{stage.passes:,}",
        ]
        for stage in report.stages
    ]
    return format_table(
        [["eps", "stage", "fooled", "accuracy", "seconds", "passes"], *rows], "<<>>>>"
    )


def _class_table(report: "Report") -> str:
    classes, heading = list(report.per_class.items()), "class"
    if len(classes) > _MOST_CLASSES:
        classes.sort(key=lambda item: item[1]["robust_accuracy"])
        classes, heading = classes[:_MOST_CLASSES], "weakest classes"
    rows = [
        [
            str(label),
            f"{row['images']:,}",
            f"{row['clean_accuracy']:.1%}",
            f"{row['robust_accuracy']:.1%}",
        ]
        for label, row in classes
    ]
    robust = "robust at the median" if report.is_minimal else "robust"
    return format_table([[heading, "images", "clean", robust], *rows], "<>>>")
