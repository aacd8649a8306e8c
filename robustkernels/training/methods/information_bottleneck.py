"""The training method of Dong and He (2023)."""

import copy
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from robustkernels._utils.modules import device_of
from robustkernels.models import logits_and_features
from robustkernels.ops.feature_kl import feature_kl, information_bottleneck_loss
from robustkernels.training.adversaries.adversary import Attack, Radius, check_sizes
from robustkernels.training.adversaries.projected import FastStep
from robustkernels.training.methods.losses import CrossEntropy, Loss
from robustkernels.training.methods.method import Inputs, Method, chosen_attack
from robustkernels.training.methods.passes import Pass, bare


class InformationBottleneck(Method):
    """Two updates a batch with ``rk.information_bottleneck_loss``: adversarial, then clean.

    Both pull the student's features towards the teacher's features of the clean batch. Unless one
    is given, the attack is ``FastStep(eps, **settings)``; eps is 8/255 by default.

    Args:
        teacher: a classifier trained on clean data. The method keeps a frozen copy of it.
        loss: takes the place of the cross-entropy.
        from_teacher: whether ``prepare`` gives a student the teacher's weights, so that their
            features correspond. It does so once, so a second ``fit`` goes on from the first.
    """

    def __init__(
        self,
        teacher: nn.Module,
        *,
        eps: Radius | None = None,
        beta: float = 1e-3,
        temperature: float = 1.0,
        from_teacher: bool = True,
        attack: Attack | None = None,
        loss: Loss | None = None,
        awp: float = 0.0,
        **settings: Any,
    ) -> None:
        attack = chosen_attack(self, attack, FastStep, eps, settings)
        super().__init__(attack=attack, loss=loss, awp=awp)
        check_sizes(self, beta=beta)
        self.teacher = copy.deepcopy(bare(teacher)).eval().requires_grad_(False)
        self.beta = beta
        self.temperature = temperature
        self.from_teacher = from_teacher
        self._students: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def prepare(self, model: nn.Module) -> None:
        model = bare(model)
        self.teacher.to(device_of(model))
        if not self.from_teacher or model in self._students:
            return
        # Compared first, as load_state_dict copies what fits before it raises.
        if _shapes(model) != _shapes(self.teacher):
            raise ValueError(
                "InformationBottleneck: the student's layers differ from the teacher's, so it "
                "cannot start from the teacher's weights; pass from_teacher=False"
            )
        model.load_state_dict(self.teacher.state_dict())
        self._students.add(model)

    def updates(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Inputs]:
        for _, _, x_adv in super().updates(model, x, y):
            with torch.no_grad():
                _, reference = logits_and_features(self.teacher, x)
            yield x_adv, y, reference
            yield x, y, reference

    def objective(self, model: nn.Module, x: Tensor, y: Tensor, reference: Tensor) -> Tensor:
        outputs, features = logits_and_features(Pass(bare(model), self.loss.outputs), x)
        if self.loss == CrossEntropy():
            return information_bottleneck_loss(
                outputs, y, features, reference, beta=self.beta, temperature=self.temperature
            )
        divergence = feature_kl(features, reference, temperature=self.temperature)
        return self.loss(outputs, y) + self.beta * divergence


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
