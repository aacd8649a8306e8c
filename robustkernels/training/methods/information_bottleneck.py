"""The training method of Dong and He (2023)."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from robustkernels._utils.checks import check_sizes
from robustkernels._utils.modules import copy_model, device_of, unwrap_model
from robustkernels.models import logits_and_features
from robustkernels.ops.feature_kl import feature_kl, information_bottleneck_loss
from robustkernels.training.adversaries.adversary import DEFAULT_EPS
from robustkernels.training.adversaries.projected import FastStep
from robustkernels.training.methods.losses import CrossEntropy
from robustkernels.training.methods.method import Inputs, Method
from robustkernels.training.methods.passes import Pass


@dataclass(init=False, eq=False, kw_only=True)
class InformationBottleneck(Method, name="ib"):
    """Two updates a batch with ``rk.information_bottleneck_loss``: adversarial, then clean.

    Both pull the student's features towards the teacher's features of the clean batch.

    Args:
        teacher: a classifier trained on clean data. The method keeps a frozen copy of it.
        beta: the weight of the KL term.
        temperature: of the softmax over features.
        from_teacher: start the student from the teacher's weights, so that their features
            correspond. That happens once, so a second ``fit`` goes on from the first.
        settings: those of ``Method`` and of ``FastStep``.
    """

    attack = FastStep(DEFAULT_EPS)
    teacher: nn.Module = field(kw_only=False, repr=False)
    beta: float = 1e-3
    temperature: float = 1.0
    from_teacher: bool = True
    _students: weakref.WeakSet[nn.Module] = field(init=False, repr=False)

    def __post_init__(self) -> None:
        check_sizes("InformationBottleneck", beta=self.beta, temperature=self.temperature)
        self.teacher = copy_model(unwrap_model(self.teacher)).eval().requires_grad_(False)
        self._students = weakref.WeakSet()

    def prepare(self, model: nn.Module) -> None:
        model = unwrap_model(model)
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
        self._students = weakref.WeakSet([*self._students, model])

    def updates(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Inputs]:
        for _, _, x_adv in super().updates(model, x, y):
            with torch.no_grad():
                _, reference = logits_and_features(self.teacher, x.clone())
            yield x_adv, y, reference
            yield x, y, reference

    def objective(self, model: nn.Module, x: Tensor, y: Tensor, reference: Tensor) -> Tensor:
        outputs, features = logits_and_features(Pass(unwrap_model(model), self.loss.outputs), x)
        if self.loss == CrossEntropy():
            return information_bottleneck_loss(
                outputs, y, features, reference, beta=self.beta, temperature=self.temperature
            )
        divergence = feature_kl(features, reference, temperature=self.temperature)
        return self.loss(outputs, y) + self.beta * divergence


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
