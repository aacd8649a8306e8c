"""`keep_best_` and `apgd_step_`."""

from typing import ClassVar

import pytest
import torch
from hypothesis import strategies as st

from robustkernels import reference
from robustkernels.ops.apgd_step import apgd_step_
from robustkernels.ops.attack_loss import graded_attack_loss
from robustkernels.ops.keep_best import keep_best_
from robustkernels.reference.attack_loss import graded_attack_loss as graded_reference
from tests.ops.iterate_tester import IterateTester
from tests.ops.tester import placed


def standing(batch):
    verdicts = torch.tensor([0, 0, 0, 0, 1, 2, 3], dtype=torch.uint8)
    return dict(
        value=torch.randint(3, (batch,)).float(),
        verdict=verdicts[torch.randint(7, (batch,))],
        best_value=torch.randint(3, (batch,)).float(),
        best_verdict=verdicts[torch.randint(5, (batch,))],
        running=torch.rand(batch) < 0.8,
    )


class TestApgd(IterateTester):
    fused = staticmethod(apgd_step_)
    reference = staticmethod(reference.apgd_step_)
    options: ClassVar = {"norm": "l2", "interval": 4}
    option_strategy = st.fixed_dictionaries(
        dict(
            norm=st.sampled_from(["linf", "l2"]),
            first=st.booleans(),
            interval=st.sampled_from([0, 4]),
        )
    )
    slack = 4.0

    def make(self, batch, width):
        x, eps = torch.rand(batch, width), 0.02 * width**0.5 * (1 + torch.rand(batch))
        x_adv, previous, best = ((x + 0.02 * torch.randn_like(x)).clamp(0, 1) for _ in range(3))
        progress = torch.randint(5, (batch, 5)).float() % torch.tensor([5, 3, 3, 5, 2])
        progress[:, 0] *= eps / 2
        rows = dict(x_adv=x_adv, x=x, grad=torch.randn_like(x), previous=previous, best=best)
        return (
            rows
            | dict(best_grad=torch.randn_like(x))
            | standing(batch)
            | dict(progress=progress, eps=eps)
        )

    def kernel_settings(self):
        return "l2", False, 4

    @pytest.mark.parametrize("size", [0.0, 1e-30, 1e30])
    def test_any_size_of_gradient(self, kernel, size):
        inputs = self.make(6, 40)
        self.compare(placed(inputs | {"grad": inputs["grad"] * size}, kernel.device))


@pytest.mark.parametrize("latest", [False, True])
@pytest.mark.parametrize("width", [1, 37, 20_000])
def test_keep_best_matches_the_reference(kernel, width, latest):
    torch.manual_seed(0)
    batch = 40 if width < 100 else 3
    x_adv, best = torch.rand(2, batch, width, device=kernel.device)
    numbers, expected = placed(standing(batch), kernel.device).values(), best.clone()
    results = keep_best_(x_adv, best, *numbers, latest=latest)
    wanted = reference.keep_best_(x_adv, expected, *numbers, latest=latest)
    torch.testing.assert_close((best, *results), (expected, *wanted), rtol=0, atol=0)


@pytest.mark.parametrize("loss", [graded_attack_loss, graded_reference])
@pytest.mark.parametrize("spare_classes", [0, 50])
def test_the_verdict_follows_argmax_and_grades_narrow_wins(kernel, loss, spare_classes):
    rows = [[9, 10, 0], [10, 10, 0], [0, 10, 10], [0, 10, 10.5], [0, 10, 12], [0, 10, torch.nan]]
    logits = torch.nn.functional.pad(torch.tensor(rows), (0, spare_classes)).to(kernel.device)
    labels = torch.ones(6, dtype=torch.long, device=kernel.device)
    assert loss(logits, labels, "margin", False, None, 0.0, 0.1)[2].tolist() == [0, 1, 0, 1, 2, 3]
    assert loss(logits, labels, "margin", True, None, 0.0, 0.05)[2].tolist() == [2, 0, 1, 0, 0, 0]
