"""The result of an evaluation."""

import bisect
import dataclasses
import json
import math
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import NormalDist, fmean, median
from typing import Any

from torch import Tensor

from robustkernels._utils.files import Location, replacing
from robustkernels.evaluation.text import as_text

REPORT_KIND, _VERSION = "robustkernels report", 2


@dataclass(frozen=True)
class Stage:
    """One stage at one radius.

    Args:
        eps: the radius, or None where each sample has its own.
        name: the stage's.
        fooled: the samples that it was the first to fool. For a random model, the expected number.
        accuracy: what was left after it.
        seconds: its time, summed over the ranks.
        passes: images through the model, with or without a gradient.
    """

    eps: float | None
    name: str
    fooled: int
    accuracy: float
    seconds: float
    passes: int


@dataclass(frozen=True)
class Samples:
    """A list for each fact, in the order of the data. A random model's are those of most draws.

    Args:
        label: the true class.
        clean_prediction: the model's class for the clean input, or -1 for a NaN.
        adversarial_prediction: the same for the example.
        distance: the size of the smallest verified perturbation: 0 if the sample needs none, and
            None if none was found.
        stage: what found it; "clean" for 0.
        target: in a targeted evaluation, the class to reach.
        expected_accuracy: for a random model, the share of draws that are right: on the clean
            input, and then at each radius from the smallest up.
    """

    label: list[int]
    clean_prediction: list[int]
    adversarial_prediction: list[int]
    distance: list[float | None]
    stage: list[str | None]
    target: list[int] | None = None
    expected_accuracy: list[list[float]] | None = None

    def __len__(self) -> int:
        return len(self.label)


@dataclass(frozen=True, repr=False)
class Report:
    """Accuracies are fractions. With several radii, those that name none are for the largest.

    Args:
        settings: what was asked for, and where it ran.
        versions: of this package, torch and Python.
        stages: what each stage did.
        samples: what happened to each sample.
        warnings: signs that the figure should not be taken at its word.
        draw_variance: for a random model, the variance that its draws leave in an accuracy.
        images: the samples that ``keep_examples`` asked for.
        adversarial: their examples.
    """

    settings: dict[str, Any]
    versions: dict[str, str]
    stages: list[Stage]
    samples: Samples
    warnings: list[str]
    draw_variance: float = 0.0
    images: Tensor | None = field(default=None, compare=False)
    adversarial: Tensor | None = field(default=None, compare=False)

    @property
    def protocol(self) -> str:
        return self.settings["protocol"]

    @property
    def is_minimal(self) -> bool:
        return self.settings["eps"] == "minimal"

    @property
    def eps(self) -> float:
        """The largest radius. In a minimal evaluation, the largest distance that was found."""
        return max(self._radii())

    @property
    def clean_accuracy(self) -> float:
        return fmean(self._clean_scores())

    @property
    def robust_accuracy(self) -> float:
        return self.accuracy_at(self.eps)

    @property
    def balanced_clean_accuracy(self) -> float:
        return fmean(row["clean_accuracy"] for row in self.per_class.values())

    @property
    def balanced_robust_accuracy(self) -> float:
        """The mean over the classes that occur, so that a rare class counts as much as any."""
        return fmean(row["robust_accuracy"] for row in self.per_class.values())

    @property
    def target_success_rate(self) -> float | None:
        """In a targeted evaluation, the share of other classes' samples that reach the target."""
        samples = self.samples
        rows = zip(samples.distance, samples.label, samples.target or samples.label, strict=True)
        reached = [distance is not None for distance, label, target in rows if label != target]
        return fmean(reached) if reached else None

    @property
    def median_distance(self) -> float | None:
        """In a minimal evaluation, over the samples that are right and not of their target."""
        if not self.is_minimal:
            raise ValueError('median_distance needs the smallest perturbations: pass eps="minimal"')
        samples = self.samples
        spared = sum(
            right
            for right, label, target in zip(
                self._clean_scores(), samples.label, samples.target or (), strict=False
            )
            if label == target
        )
        distances = self._distances_of_the_correct()
        del distances[len(distances) - int(spared) :]  # Theirs are infinite, and come last.
        return median(distances) if distances and median(distances) < math.inf else None

    @property
    def curve(self) -> dict[float, float]:
        """Robust accuracy at each radius, from the smallest up."""
        if self.samples.expected_accuracy:
            return {eps: self.accuracy_at(eps) for eps in self._radii()}
        distances = self._distances_of_the_correct()
        return {
            eps: (len(distances) - bisect.bisect_right(distances, eps)) / len(self.samples)
            for eps in self._radii()
        }

    @property
    def per_class(self) -> dict[int, dict[str, float]]:
        """In a minimal evaluation, robust accuracy is that at the median distance."""
        eps, rows = self._class_eps(), defaultdict(list)
        for label, *scores in zip(
            self.samples.label, self._clean_scores(), self._scores(eps), strict=True
        ):
            rows[label].append(scores)
        return {
            label: {
                "images": len(scores),
                "clean_accuracy": fmean(clean for clean, _ in scores),
                "robust_accuracy": fmean(robust for _, robust in scores),
            }
            for label, scores in sorted(rows.items())
        }

    @property
    def seconds(self) -> float:
        return sum(stage.seconds for stage in self.stages)

    @property
    def passes(self) -> int:
        return sum(stage.passes for stage in self.stages)

    def accuracy_at(self, eps: float) -> float:
        """Robust accuracy at one radius.

        Args:
            eps: one of the radii, or any radius after a minimal evaluation.
        """
        return fmean(self._scores(eps))

    def is_robust(self, eps: float | None = None) -> list[bool]:
        """For each sample, whether it withstood the attacks; for a random model, on most draws.

        Args:
            eps: as in ``accuracy_at``; by default, the largest.
        """
        return [score > 0.5 for score in self._scores(self.eps if eps is None else eps)]

    def interval(self, accuracy: float | None = None, level: float = 0.95) -> tuple[float, float]:
        """Wilson's confidence interval.

        It covers the choice of test images and a random model's draws, not what a stronger attack
        might find.

        Args:
            accuracy: by default, the robust one.
            level: the confidence.
        """
        share = self.robust_accuracy if accuracy is None else accuracy
        if not (0 <= share <= 1 and 0 < level < 1):
            raise ValueError(f"accuracy and level must be fractions, not {share} and {level}")
        z_squared = NormalDist().inv_cdf((1 + level) / 2) ** 2
        weight = z_squared / len(self.samples)
        middle = share + weight / 2
        half = math.sqrt(
            weight * (share * (1 - share) + weight / 4) + z_squared * self.draw_variance
        )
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
            "balanced": {
                "eps": self._class_eps(),
                "clean": self.balanced_clean_accuracy,
                "robust": self.balanced_robust_accuracy,
            },
            "median_distance": self.median_distance if self.is_minimal else None,
            "target_success_rate": self.target_success_rate,
            "draw_variance": self.draw_variance,
            "warnings": self.warnings,
            "settings": self.settings,
            "versions": self.versions,
            "stages": [dataclasses.asdict(stage) for stage in self.stages],
            "per_class": [{"class": c, **row} for c, row in self.per_class.items()],
            "samples": {
                name: list(column) for name, column in vars(self.samples).items() if column
            },
        }

    def save(self, path: Location) -> None:
        """Writes all but the images as JSON.

        Args:
            path: the file.
        """
        with replacing(path, REPORT_KIND) as file:
            file.write(json.dumps(self.to_dict(), indent=1, allow_nan=False).encode() + b"\n")

    @staticmethod
    def load(path: Location) -> "Report":
        """Reads what ``save`` wrote, in this release or an earlier one.

        Args:
            path: the file.
        """
        try:
            saved = json.loads(Path(path).expanduser().read_bytes())
            if saved["format"] != REPORT_KIND or saved["version"] not in range(1, _VERSION + 1):
                raise ValueError(f"it is a {saved['format']} of version {saved['version']}")
            stages, samples = [Stage(**row) for row in saved["stages"]], Samples(**saved["samples"])
            about = saved["warnings"], saved.get("draw_variance", 0.0)
            return Report(saved["settings"], saved["versions"], stages, samples, *about)
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(
                f"{path} is not a {REPORT_KIND} of version 1 to {_VERSION}: {error}"
            ) from error

    def __repr__(self) -> str:
        return as_text(self)

    def _class_eps(self) -> float:
        return (self.median_distance or self.eps) if self.is_minimal else self.eps

    def _radii(self) -> list[float]:
        if not self.is_minimal:
            return self.settings["eps"]
        return sorted({0.0, *(d for d in self.samples.distance if d is not None)})

    def _clean_scores(self) -> list[float]:
        samples = self.samples
        if samples.expected_accuracy:
            return [scores[0] for scores in samples.expected_accuracy]
        rows = zip(samples.label, samples.clean_prediction, samples.stage, strict=True)
        return [float(label == predicted and stage != "clean") for label, predicted, stage in rows]

    def _scores(self, eps: float) -> list[float]:
        if not (eps >= 0 if self.is_minimal else eps in self.settings["eps"]):
            raise ValueError(f"eps={eps} is not among the radii evaluated: {self.settings['eps']}")
        if expected := self.samples.expected_accuracy:
            return [scores[1 + self.settings["eps"].index(eps)] for scores in expected]
        rows = zip(self._clean_scores(), self.samples.distance, strict=True)
        return [right * (distance is None or distance > eps) for right, distance in rows]

    def _distances_of_the_correct(self) -> list[float]:
        rows = zip(self._clean_scores(), self.samples.distance, strict=True)
        return sorted(math.inf if d is None else d for right, d in rows if right)
