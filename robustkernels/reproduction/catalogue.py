"""Every table and figure that can be reproduced."""

import json
from collections.abc import Collection, Sequence
from dataclasses import asdict, dataclass
from importlib.resources import files
from typing import Any, Protocol

from robustkernels.reproduction import contenders as models
from robustkernels.reproduction import figures, protocols
from robustkernels.reproduction.budgets import FD, IB
from robustkernels.reproduction.contenders import Contender
from robustkernels.reproduction.lab import Lab, write_json
from robustkernels.reproduction.tables import Table, Trials

_FORMAT, _VERSION = "robustkernels reproduction", 1
_PUBLISHED = json.loads(files(__package__).joinpath("published.json").read_bytes())


class Product(Protocol):
    def measure(self, lab: Lab, trials: Trials, stem: str) -> dict[str, Any]: ...

    def describe(self, result: dict[str, Any]) -> str: ...


@dataclass(frozen=True)
class Experiment:
    name: str
    title: str
    data: tuple[str, ...]
    contenders: Sequence[Contender]
    product: Product

    @property
    def paper(self) -> str:
        return FD if self.name.startswith(FD) else IB

    def run(self, lab: Lab, only: Collection[str] = ()) -> str:
        """Measures what is missing for all the models, or ``only`` some, and stores the result.

        Returns it as text.
        """
        trials = {c.name: lab.trials(c) for c in self.contenders if not only or c.name in only}
        stem = f"{self.name}-{lab.name}"
        result = self.product.measure(lab, trials, stem)
        settings = {name: seeds[0].settings for name, seeds in trials.items()}
        about = dict(format=_FORMAT, version=_VERSION, experiment=self.name, data=lab.name)
        about |= dict(budget=asdict(lab.budget), machine=lab.machine, models=settings)
        write_json(lab.folder / f"{stem}.json", about | result)
        runs: dict[str, list[str]] = {}
        for name, s in settings.items():
            images = s["train_images"] - s["validation_images"]
            run = f"{s['model']}, {s['epochs']} epochs of {images:,} images"
            runs.setdefault(run, []).append(name)
        budget = "\n".join(f"{', '.join(names)}: {run}" for run, names in runs.items())
        heading = f"{self.name} on {lab.name}: {self.title}. Seeds: {lab.budget.seeds}"
        return f"{heading}\n{budget}\n\n{self.product.describe(result)}"


def _wei(attacks: int) -> Table:
    return Table(lambda lab: protocols.wei(lab.name)[:attacks], _PUBLISHED[FD])


def _dong(table: str, *pgd_steps: int, radii: tuple[float, ...] = protocols.IB_RADII) -> Table:
    return Table(lambda lab: protocols.dong(lab.budget, pgd_steps, radii), _PUBLISHED[table])


_BOTH, _CIFAR10, _CIFAR100 = ("cifar10", "mnist"), ("cifar10",), ("cifar100-coarse",)
_VARIANTS = (models.B, models.F, models.D, models.F_D)
_PAIR = (models.PLAIN, models.STUDENT)
_CONTROLS = (models.PLAIN, models.FAST_AT, models.student(0), models.STUDENT)
_DEFENCES = (models.TRADES_6, models.TRADES_1, models.ADT, models.FEATURE_SCATTER)

EXPERIMENTS = {
    experiment.name: experiment
    for experiment in [
        Experiment("fd-table1", "seven attacks", _BOTH, (*_VARIANTS, models.ADVT), _wei(7)),
        Experiment("fd-table2", "clean accuracy", _BOTH, _VARIANTS, _wei(0)),
        Experiment(
            "fd-table3",
            "adversarial training",
            _BOTH,
            (models.F_D, models.ADVT, models.ADVT_F, models.ADVT_B),
            _wei(4),
        ),
        Experiment("fd-tsne", "t-SNE of the outputs", _BOTH, _VARIANTS, figures.TSNE),
        Experiment(
            "fd-signs",
            "both signs of the diversity loss",
            ("mnist",),
            (models.D, models.D_PRINTED, models.F, models.F_D, models.F_D_PRINTED),
            _wei(4),
        ),
        Experiment(
            "ib-table3",
            "beside other defences",
            _CIFAR10,
            (*_CONTROLS, *_DEFENCES),
            _dong("ib-table3", 20, 100, radii=(8 / 255,)),
        ),
        Experiment(
            "ib-table4",
            "ResNet and VGG",
            _CIFAR10,
            (*_PAIR, models.PLAIN_VGG, models.STUDENT_VGG),
            _dong("ib-table4", 40),
        ),
        Experiment("ib-table5", "20 classes", _CIFAR100, _PAIR, _dong("ib-table5", 20, 100)),
        Experiment("ib-table6", "the small CNN", ("mnist",), _CONTROLS, _dong("ib-table6", 40)),
        Experiment(
            "ib-table7", "the small CNN", ("fashion-mnist",), _CONTROLS, _dong("ib-table7", 20, 100)
        ),
        Experiment(
            "ib-beta",
            "a sweep of beta",
            ("mnist", "fashion-mnist"),
            (models.student(0), models.STUDENT, *map(models.student, (0.1, 1, 10))),
            Table(lambda lab: protocols.dong(lab.budget, (), protocols.IB_RADII)[:1], {}),
        ),
        Experiment("ib-curves", "accuracy by epoch", _CIFAR100 + _CIFAR10, _PAIR, figures.CURVES),
        Experiment("ib-maps", "activation and feature maps", _CIFAR10, _PAIR, figures.MAPS),
    ]
}
