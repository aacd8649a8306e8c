"""Trains each model once, and keeps what is measured on it, so that a second call goes on."""

import hashlib
import json
import platform
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustkernels._utils.files import replacing
from robustkernels._utils.identity import check_same, digest
from robustkernels._utils.seeds import seeded
from robustkernels.attacks import fgsm
from robustkernels.data import ImageSet, Splits
from robustkernels.evaluation import evaluate
from robustkernels.evaluation.accuracy import run_attacks
from robustkernels.models import load_checkpoint
from robustkernels.native import __version__
from robustkernels.ops.diversity import logdet_diversity
from robustkernels.reproduction.budgets import Budget
from robustkernels.reproduction.contenders import Contender
from robustkernels.reproduction.protocols import Probe
from robustkernels.training import Epoch, Recipe, accuracy, fit_recipe
from robustkernels.training.loop.folder import BEST
from robustkernels.training.recipes.train import holds_run

_BATCH_SIZE = 250
CURVE_EPS = 8 / 255


def write_json(path: Path, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=1).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from error


@dataclass
class Lab:
    """One data set under one budget.

    Args:
        name: of the data set.
        data: its training and test images.
        budget: how much training and testing each model gets.
        folder: for the results. The models are in ``folder / name``.
        device: where the work is done.
        progress: whether to show progress bars.
    """

    name: str
    data: Splits
    budget: Budget
    folder: Path
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    progress: bool = True

    def trials(self, contender: Contender) -> list["Trial"]:
        return [Trial(self, contender, seed) for seed in range(self.budget.seeds)]

    @cached_property
    def train(self) -> ImageSet:
        images, train = self.budget.train_images, self.data.train
        return train if images is None or images >= len(train) else train.split(images)[1]

    @cached_property
    def digest(self) -> str:
        return digest(*self.data.train[:], *self.data.test[:])

    def test(self, images: int | None) -> ImageSet:
        return ImageSet(*self.data.test[:images]).to(self.device)

    def test_for(self, probe: Probe) -> ImageSet:
        return self.test(self.budget.search_images if probe.searches else self.budget.test_images)

    @property
    def machine(self) -> dict[str, Any]:
        is_gpu = self.device.type == "cuda"
        return {
            "device": torch.cuda.get_device_name(self.device) if is_gpu else platform.machine(),
            "threads": torch.get_num_threads(),
            "robustkernels": __version__,
            "torch": str(torch.__version__),
        }


class Trial:
    """A contender with one seed. It is trained when a figure is asked for that is not stored."""

    def __init__(self, lab: Lab, contender: Contender, seed: int) -> None:
        self.lab, self.contender, self.seed = lab, contender, seed
        self.recipe = contender.recipe(lab.name, lab.budget)
        self.folder = lab.folder / lab.name / f"{contender.name}-seed-{seed}"
        self.teacher = contender.teacher and Trial(lab, contender.teacher, seed)
        sizes = dict(train_images=len(lab.train), validation_images=lab.budget.validation_images)
        self.settings = self.recipe.given() | sizes
        if holds_run(self.folder):
            saved = read_json(self.folder / "settings.json")
            # Version 1 kept no digest of the data.
            before = {"data": lab.digest} | {
                n: saved.pop(n) for n in (*sizes, "data") if n in saved
            }
            now = self.recipe.identity() | sizes | {"data": lab.digest}
            where = f"name another folder for these results: {self.folder}"
            check_same(Recipe(**saved).identity() | before, now, where)

    @cached_property
    def model(self) -> nn.Module:
        self.history()
        return load_checkpoint(self.folder / BEST).model.to(self.lab.device).eval()

    def history(self) -> list[dict[str, Any]]:
        """Each epoch's metrics, with its test accuracy on clean images and under FGSM."""
        return self._stored("training", {}, self._train)

    def clean_accuracy(self) -> float:
        test = self.lab.test(None)
        return self._stored("clean", dict(images=len(test)), lambda: accuracy(self.model, test))

    def logdet(self) -> float | None:
        """The mean log-det of the exits on test images, if the model has exits."""
        test = self.lab.test(self.lab.budget.test_images)

        @torch.no_grad()
        def measure() -> float | None:
            model: Any = self.model
            if not hasattr(model, "branches"):
                return None
            exits = torch.cat([model.branches(x) for x, _ in test.batches(_BATCH_SIZE)])
            return float(logdet_diversity(exits, test.labels))

        return self._stored("logdet", dict(images=len(test)), measure)

    def accuracies_under(self, probe: Probe) -> list[float]:
        """Of the attacked images alone, as in the papers: an attack may also mend a mistake."""
        test, label = self.lab.test_for(probe), f"{self.folder.name}: {probe.name}"

        def measure() -> list[float]:
            model, progress = self.model, self.lab.progress and label
            with seeded(self.seed, self.lab.device):
                found = run_attacks(model, test, [probe], batch_size=_BATCH_SIZE, progress=progress)
            return (found.attacked == found.labels[:, None]).double().mean(0).tolist()

        settings = probe.settings | {probe.parameter: probe.strengths, "images": len(test)}
        return self._stored(probe.settings["attack"], settings, measure)

    def evaluation(self, radii: Sequence[float]) -> dict[str, Any]:
        """The accuracy under ``rk.evaluate`` at each radius, and its warnings."""
        test = self.lab.test(self.lab.budget.test_images)
        settings = dict(eps=radii, images=len(test))

        def measure() -> dict[str, Any]:
            chunks, progress = self._path("chunks", settings), self.lab.progress
            report = evaluate(
                self.model, test, eps=radii, seed=self.seed, resume=chunks, progress=progress
            )
            report.save(self._path("report", settings, ".json"))
            return dict(accuracies=[report.curve[eps] for eps in radii], warnings=report.warnings)

        return self._stored("evaluate", settings, measure)

    def _train(self) -> list[dict[str, Any]]:
        lab, train = self.lab, self.lab.train
        write_json(self.folder / "settings.json", self.settings | {"data": lab.digest})
        teacher = self.teacher.model if self.teacher else None
        classes = int(lab.data.train.labels.max()) + 1
        with seeded(self.seed, torch.device("cpu")):
            model = self.recipe.make_model(train.images.shape[1:], classes).to(lab.device)
        history = fit_recipe(
            model,
            train,
            self.recipe,
            teacher=teacher,
            out=self.folder,
            resume=True,
            progress=lab.progress and f"{lab.name} {self.folder.name}",
            validation=lab.budget.validation_images,
            on_epoch=self._test_epoch,
            distributed=False,
            seed=self.seed,
        )
        return [asdict(epoch) | read_json(self._epoch_path(epoch)) for epoch in history]

    def _test_epoch(self, epoch: Epoch, model: nn.Module) -> None:
        """For the training curves. These scores choose nothing."""
        test = self.lab.test(self.lab.budget.test_images)
        one_step = accuracy(model, test, attack=lambda *batch: fgsm(*batch, eps=CURVE_EPS))
        scores = dict(test_accuracy=accuracy(model, test), test_fgsm_accuracy=one_step)
        write_json(self._epoch_path(epoch), scores | dict(test_images=len(test)))

    def _epoch_path(self, epoch: Epoch) -> Path:
        return self.folder / "epochs" / f"{epoch.epoch}.json"

    def _path(self, kind: str, settings: dict[str, Any], suffix: str = "") -> Path:
        hashed = hashlib.blake2b(json.dumps(settings, sort_keys=True).encode(), digest_size=6)
        return self.folder / "measured" / f"{kind}-{hashed.hexdigest()}{suffix}"

    def _stored(self, kind: str, settings: dict[str, Any], measure: Callable[[], Any]) -> Any:
        path = self._path(kind, settings, ".json")
        if not path.exists():
            if kind != "training":  # Train first, or its time would count as this measurement's.
                self.history()
            started = time.process_time()
            record = dict(value=measure(), settings=settings, machine=self.lab.machine)
            write_json(path, record | dict(cpu_seconds=time.process_time() - started))
        return read_json(path)["value"]
