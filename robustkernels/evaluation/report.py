"""The result of an evaluation."""

import dataclasses
import json
import math
import textwrap
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist
from typing import Any

from torch import Tensor

from robustkernels._utils.files import Location, replacing
from robustkernels._utils.tables import format_table

REPORT_KIND, _VERSION = "robustkernels report", 1
_MOST_PRINTED_CLASSES = 20


@dataclass(frozen=True)
class Stage:
    """One stage at one radius. ``accuracy`` is what was left after it; the rest are its own."""

    eps: float
    name: str
    fooled: int
    accuracy: float
    seconds: float
    passes: int


@dataclass(frozen=True)
class Samples:
    """A list for each fact, in the order of the data.

    ``distance`` is the size of the smallest confirmed perturbation, and ``stage`` what found it:
    0 and "clean" where the model is wrong anyway, and None where nothing fooled it.
    """

    label: list[int]
    clean_prediction: list[int]
    adversarial_prediction: list[int]
    distance: list[float | None]
    stage: list[str | None]

    def __len__(self) -> int:
        return len(self.label)


@dataclass(frozen=True, repr=False)
class Report:
    """Accuracies are fractions. With several radii, those that name none are for the largest.

    ``images`` and ``adversarial`` hold the samples that ``keep_examples`` asked for.
    """

    settings: dict[str, Any]
    versions: dict[str, str]
    stages: list[Stage]
    samples: Samples
    warnings: list[str]
    images: Tensor | None = field(default=None, compare=False)
    adversarial: Tensor | None = field(default=None, compare=False)

    @property
    def protocol(self) -> str:
        return self.settings["protocol"]

    @property
    def eps(self) -> float:
        return max(self.settings["eps"])

    @property
    def clean_accuracy(self) -> float:
        return sum(self._is_correct()) / len(self.samples)

    @property
    def robust_accuracy(self) -> float:
        return self.curve[self.eps]

    @property
    def curve(self) -> dict[float, float]:
        """Robust accuracy at each radius, from the smallest up."""
        return {eps: sum(self.is_robust(eps)) / len(self.samples) for eps in self.settings["eps"]}

    @property
    def per_class(self) -> dict[int, dict[str, float]]:
        labels = self.samples.label
        correct, robust = (
            Counter(label for label, flag in zip(labels, flags, strict=True) if flag)
            for flags in (self._is_correct(), self.is_robust())
        )
        return {
            c: {"images": n, "clean_accuracy": correct[c] / n, "robust_accuracy": robust[c] / n}
            for c, n in sorted(Counter(labels).items())
        }

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)

    @property
    def passes(self) -> int:
        return sum(stage.passes for stage in self.stages)

    def is_robust(self, eps: float | None = None) -> list[bool]:
        """For each sample, whether it withstood ``eps``, which must be one of the radii."""
        eps = self.eps if eps is None else eps
        if eps not in self.settings["eps"]:
            raise ValueError(f"eps={eps} is not among the radii evaluated: {self.settings['eps']}")
        return [distance is None or distance > eps for distance in self.samples.distance]

    def interval(self, accuracy: float | None = None, level: float = 0.95) -> tuple[float, float]:
        """Wilson's confidence interval for ``accuracy``, by default the robust one.

        It covers the choice of test images, not what a stronger attack might find.
        """
        share = self.robust_accuracy if accuracy is None else accuracy
        if not (0 <= share <= 1 and 0 < level < 1):
            raise ValueError(f"accuracy and level must be fractions, not {share} and {level}")
        weight = NormalDist().inv_cdf((1 + level) / 2) ** 2 / len(self.samples)
        middle, half = share + weight / 2, math.sqrt(weight * (share * (1 - share) + weight / 4))
        return max((middle - half) / (1 + weight), 0.0), min((middle + half) / (1 + weight), 1.0)

    def to_dict(self) -> dict[str, Any]:
        def measured(accuracy: float) -> dict[str, Any]:
            return {"accuracy": accuracy, "interval_95": list(self.interval(accuracy))}

        return {
            "format": REPORT_KIND,
            "version": _VERSION,
            "protocol": self.protocol,
            "images": len(self.samples),
            "clean": measured(self.clean_accuracy),
            "robust": [{"eps": eps, **measured(value)} for eps, value in self.curve.items()],
            "warnings": self.warnings,
            "settings": self.settings,
            "versions": self.versions,
            "stages": [dataclasses.asdict(stage) for stage in self.stages],
            "per_class": [{"class": c, **row} for c, row in self.per_class.items()],
            "samples": dataclasses.asdict(self.samples),
        }

    def save(self, path: Location) -> None:
        """Writes all but the images as JSON."""
        with replacing(path, REPORT_KIND) as file:
            file.write(json.dumps(self.to_dict(), indent=1, allow_nan=False).encode() + b"\n")

    @staticmethod
    def load(path: Location) -> "Report":
        try:
            saved = json.loads(Path(path).expanduser().read_bytes())
            if (saved["format"], saved["version"]) != (REPORT_KIND, _VERSION):
                raise ValueError(f"it is a {saved['format']} of version {saved['version']}")
            stages, samples = [Stage(**row) for row in saved["stages"]], Samples(**saved["samples"])
            return Report(saved["settings"], saved["versions"], stages, samples, saved["warnings"])
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is not a {REPORT_KIND} of version {_VERSION}: {error}"
            ) from error

    def __repr__(self) -> str:
        settings = self.settings
        title = (
            f"Protocol: {self.protocol}. {len(self.samples):,} images, {settings['norm']} norm, "
            f"seed {settings['seed']}, {self.seconds:.1f} s"
        )
        warnings = [textwrap.fill(f"Warning: {text}", 100) for text in self.warnings]
        versions = ", ".join(f"{name} {version}" for name, version in self.versions.items())
        tables = self._stage_table(), self._class_table(), self._summary()
        return "\n\n".join([f"{title}\n{versions}", *tables, *warnings])

    def _is_correct(self) -> list[bool]:
        return [stage != "clean" for stage in self.samples.stage]

    def _summary(self) -> str:
        named = [("clean", self.clean_accuracy)]
        named += [(f"robust at eps {eps:.4g}", value) for eps, value in self.curve.items()]
        rows = [
            [name, f"{a:.2%}", "{:.1%} to {:.1%}".format(*self.interval(a))] for name, a in named
        ]
        return format_table([["", "accuracy", "95% interval"], *rows], "<>>")

    def _stage_table(self) -> str:
        rows = [
            [
                f"{s.eps:.4g}",
                s.name,
                f"{s.fooled:,}",
                f"{s.accuracy:.2%}",
                f"{s.seconds:.2f}",
                f"{s.passes:,}",
            ]
            for s in self.stages
        ]
        return format_table(
            [["eps", "stage", "fooled", "accuracy", "seconds", "passes"], *rows], "<<>>>>"
        )

    def _class_table(self) -> str:
        classes, heading = list(self.per_class.items()), "class"
        if len(classes) > _MOST_PRINTED_CLASSES:
            classes.sort(key=lambda item: item[1]["robust_accuracy"])
            classes, heading = classes[:_MOST_PRINTED_CLASSES], "weakest classes"
        rows = [
            [
                str(c),
                f"{r['images']:,}",
                f"{r['clean_accuracy']:.1%}",
                f"{r['robust_accuracy']:.1%}",
            ]
            for c, r in classes
        ]
        return format_table([[heading, "images", "clean", "robust"], *rows], "<>>>")
