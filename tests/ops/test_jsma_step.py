from typing import ClassVar

import torch
from hypothesis import strategies as st

from robustkernels.ops.jsma_step import jsma_step_
from robustkernels.reference import jsma_step as reference
from tests.ops.iterate_tester import IterateTester


class TestJsma(IterateTester):
    fused = staticmethod(jsma_step_)
    reference = staticmethod(reference.jsma_step_)
    options: ClassVar = {"theta": 0.25}
    option_strategy = st.fixed_dictionaries({"theta": st.sampled_from([0.1, 1.0, -0.3])})

    def make(self, batch, width):
        x = (1.4 * torch.rand(batch, width) - 0.2).clamp(0, 1)
        used = torch.rand_like(x) < 0.3
        ties = torch.randn_like(x).mul(3).round()
        return {"x_adv": torch.where(used, 0.5, x), "x": x, "grad": ties}

    def kernel_settings(self):
        return (0.25,)

    def test_skips_used_saturated_and_harmful_features(self, kernel):
        x = torch.tensor([[0.0, 1.0, 0.0, 0.0, 0.5, 0.0]], device=kernel.device)
        grad = torch.tensor([[1.0, 9.0, 3.0, -9.0, 2.0, 0.0]], device=kernel.device)
        x_adv = x.clone()
        for expected, moves in (
            ([0, 1, 0.75, 0, 1, 0], True),
            ([0.75, 1, 0.75, 0, 1, 0], True),
            ([0.75, 1, 0.75, 0, 1, 0], False),
        ):
            assert jsma_step_(x_adv, x, grad, theta=0.75).item() == moves
            assert x_adv[0].tolist() == expected

    def test_wrong_settings_are_named(self):
        self.refuses("theta", self.make(2, 4), theta=0.0)
