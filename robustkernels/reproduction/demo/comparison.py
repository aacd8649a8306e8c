"""Trains a plain model and one with each loss, and attacks all three."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
from torch import nn

from robustkernels._utils.seeds import seeded
from robustkernels.attacks import pgd
from robustkernels.data import ImageSet
from robustkernels.evaluation.accuracy import accuracy
from robustkernels.models import CifarResNet, MultiExit, SmallCNN
from robustkernels.training.loop.fit import fit
from robustkernels.training.methods.classification import EnsembleDiversity, Standard
from robustkernels.training.methods.information_bottleneck import InformationBottleneck
from robustkernels.training.methods.method import Method

PGD_STEPS = 20
PGD_STEPS_PER_EPS = 4
_CLASSES = 10
_CPU = torch.device("cpu")

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class Demo:
    """``eps`` is the Linf radius of the student's training, and of the attack on every model."""

    eps: float
    plain_epochs: int
    multi_exit_epochs: int
    student_epochs: int
    batch_size: int
    test_images: int


DEMOS = {
    "digits": Demo(
        eps=0.15,
        plain_epochs=30,
        multi_exit_epochs=15,
        student_epochs=40,
        batch_size=64,
        test_images=360,
    ),
    "mnist": Demo(
        eps=0.2,
        plain_epochs=2,
        multi_exit_epochs=1,
        student_epochs=2,
        batch_size=128,
        test_images=2000,
    ),
}


@dataclass(frozen=True)
class Trainer:
    """Trains each of the three models on ``data``, on the device that holds it."""

    data: ImageSet
    demo: Demo
    seed: int = 0
    progress: bool = True

    def plain(self) -> nn.Module:
        with seeded(self.seed, _CPU):
            model = SmallCNN(self.data.images.shape[1:], _CLASSES)
        return self._fit("plain", model, Standard(), self.demo.plain_epochs, lr=5e-3)

    def multi_exit(self, **loss_options: Any) -> MultiExit:
        """The F+D variant, on a ResNet narrow enough for a CPU."""
        example = self.data.images[:1].cpu()
        with seeded(self.seed, _CPU):
            backbone = CifarResNet(8, _CLASSES, in_channels=example.shape[1], width=8)
            taps = ["layer1", "layer2", "layer3"]
            model = MultiExit(backbone, taps, _CLASSES, example, pyramid_width=16, exit_width=32)
        method = EnsembleDiversity(weights=(1, 2, 3), **loss_options)
        return self._fit("multi-exit", model, method, self.demo.multi_exit_epochs, lr=1e-2)

    def student(self, teacher: nn.Module, **loss_options: Any) -> nn.Module:
        method = InformationBottleneck(teacher, eps=self.demo.eps, **loss_options)
        model = copy.deepcopy(teacher)
        return self._fit("student", model, method, self.demo.student_epochs, lr=5e-3)

    def _fit(self, name: str, model: Model, method: Method, epochs: int, lr: float) -> Model:
        model.to(self.data.images.device)
        fit(
            model,
            self.data,
            method=method,
            epochs=epochs,
            batch_size=self.demo.batch_size,
            lr=lr,
            validation=None,
            seed=self.seed,
            progress=self.progress and f"train {name}",
        )
        return model


@dataclass(frozen=True)
class Score:
    """Fractions of the images that a model gets right."""

    clean: float
    robust: float


def score(model: nn.Module, data: ImageSet, eps: float, *, progress: bool | str = False) -> Score:
    attack = partial(pgd, eps=eps, steps=PGD_STEPS, step_size=eps / PGD_STEPS_PER_EPS)
    with seeded(0, data.images.device):
        return Score(accuracy(model, data), accuracy(model, data, attack=attack, progress=progress))


def compare_models(trainer: Trainer, test: ImageSet) -> dict[str, Score]:
    plain = trainer.plain()
    models = {"plain": plain, "multi-exit": trainer.multi_exit(), "student": trainer.student(plain)}
    return {
        name: score(model, test, trainer.demo.eps, progress=trainer.progress and f"attack {name}")
        for name, model in models.items()
    }
