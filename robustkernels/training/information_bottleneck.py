"""The training method of Dong and He (2023)."""

import copy
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from robustkernels.attacks.problem import Bounds, Problem
from robustkernels.models import logits_and_features
from robustkernels.ops.feature_kl import information_bottleneck_loss
from robustkernels.training.fast_at import fast_at_batch
from robustkernels.training.method import Method
from robustkernels.training.metrics import device_of


class InformationBottleneck(Method):
    """Two updates a batch with ``rk.information_bottleneck_loss``: on a Fast-AT batch, then clean.

    Both pull the student's features towards the teacher's features of the clean batch.

    Args:
        teacher: a classifier trained on clean data. The method keeps a frozen copy of it.
        eps: the Linf radius of the training attack, in the units of the images.
        step_size: the attack's one step, 1.25 eps unless given.
        from_teacher: whether ``prepare`` gives a student the teacher's weights, so that their
            features correspond. It does so once, so a second ``fit`` goes on from the first.
    """

    def __init__(
        self,
        teacher: nn.Module,
        *,
        eps: float = 8 / 255,
        beta: float = 1e-3,
        temperature: float = 1.0,
        step_size: float | None = None,
        bounds: Bounds = (0, 1),
        from_teacher: bool = True,
    ) -> None:
        self.teacher = copy.deepcopy(teacher).eval().requires_grad_(False)
        self.eps = eps
        self.beta = beta
        self.temperature = temperature
        self.step_size = 1.25 * eps if step_size is None else step_size
        self.bounds = bounds
        self.from_teacher = from_teacher
        self._students: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._checked = False

    def prepare(self, model: nn.Module) -> None:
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

    def losses(self, model: nn.Module, x: Tensor, y: Tensor) -> Iterator[Tensor]:
        if not self._checked:  # Only the first batch, as the check makes the host wait.
            self._check_attack(x, y)
        with torch.no_grad():
            _, reference = logits_and_features(self.teacher, x)
        x_adv = fast_at_batch(
            model, x, y, eps=self.eps, step_size=self.step_size, bounds=self.bounds
        )
        for batch in (x_adv, x):
            logits, features = logits_and_features(model, batch)
            yield information_bottleneck_loss(
                logits, y, features, reference, beta=self.beta, temperature=self.temperature
            )

    def _check_attack(self, x: Tensor, y: Tensor) -> None:
        problem = Problem("InformationBottleneck", x, y, self.bounds, None)
        problem.radius(self.eps, "linf")
        problem.check_sizes(step_size=self.step_size)
        self._checked = True


def _shapes(model: nn.Module) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in model.state_dict().items()}
