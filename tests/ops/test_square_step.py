from typing import ClassVar

import pytest
import torch

from robustkernels.ops.square_step import square_step_
from robustkernels.reference import square_step as reference
from tests.ops.iterate_tester import IterateTester
from tests.ops.tester import allocated_bytes, placed


class TestLinf(IterateTester):
    fused = staticmethod(square_step_)
    reference = staticmethod(reference.square_step_)
    options: ClassVar = {}

    def make(self, batch, width):
        x = torch.rand(batch, width)
        x_adv, best = ((x + 0.05 * torch.randn_like(x)).clamp(0, 1) for _ in range(2))
        inputs = dict(x_adv=x_adv, x=x, best=best, accepted=torch.rand(batch) < 0.5)
        pattern = torch.randn_like(x).sign() * (torch.rand_like(x) < 0.4)
        return inputs | dict(eps=0.1 * width**0.5 * torch.rand(batch), pattern=pattern)

    def kernel_settings(self):
        return None, 1

    def test_a_window_that_is_set_already_is_no_change(self, kernel):
        x = torch.full((2, 4), 0.5, device=kernel.device)
        x_adv, best = x + 0.25, x.clone()
        accepted, pattern = x.new_tensor([True, False]), x.new_tensor([0, 1, 1, 0])
        changed = square_step_(x_adv, x, best, accepted, x.new_tensor([0.25, 0.75]), pattern)
        assert changed.tolist() == [False, True]
        assert best.tolist() == [[0.75] * 4, [0.5] * 4]
        assert x_adv.tolist() == [[0.75] * 4, [0.5, 1, 1, 0.5]]

    def test_wrong_settings_are_named(self):
        inputs = self.make(2, 4)
        self.refuses("channels", inputs, channels=3)
        self.refuses("eps", inputs | {"eps": -inputs["eps"]})
        self.refuses("shares memory", inputs | {"best": inputs["x"]})


class TestL2(TestLinf):
    def make(self, batch, width):
        """A pattern of length 1 can cancel the old direction, which leaves only rounding."""
        inputs = super().make(batch, width)
        return inputs | {"pattern": 2 * inputs["pattern"]}

    def call(self, op, inputs, **options):
        x = inputs["x"]
        channels = next(count for count in (3, 2, 1) if x.shape[1] % count == 0)
        donor = (torch.arange(x.shape[1], device=x.device) % 5 < 2).float()
        return super().call(op, inputs, **dict(donor=donor, channels=channels) | options)

    def test_allocates_no_row(self):
        inputs, donor = self.make(8, 1000), torch.ones(1000)
        assert allocated_bytes(lambda: square_step_(*inputs.values(), donor=donor)) < 1000

    @pytest.mark.parametrize("width", [3 * 7, 3 * 32])
    def test_the_whole_budget_is_used(self, kernel, width):
        inputs = placed(self.make(5, width) | {"eps": torch.full((5,), 2.0)}, kernel.device)
        inputs["pattern"][:, ::3] = 1
        self.call(self.fused, inputs, bounds=None)
        torch.testing.assert_close((inputs["x_adv"] - inputs["x"]).norm(dim=1), inputs["eps"])
